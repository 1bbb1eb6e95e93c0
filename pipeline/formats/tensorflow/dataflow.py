"""Finds the loops and the branches in version 1's control flow of Switch and Merge nodes."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from graphkiln.pipeline.formats.tensorflow.protos import Message, attribute
from graphkiln.pipeline.formats.tensorflow.tensors import AGAIN
from graphkiln.pipeline.formats.tensorflow.validation import check_form
from graphkiln.runtime.errors import ModelError

SWITCHES = ("Switch", "RefSwitch", "_SwitchN")
MERGES = ("Merge", "RefMerge")
EXITS = ("Exit", "RefExit")
_ENTERS = ("Enter", "RefEnter")
_NEXT = ("NextIteration", "RefNextIteration")

_Guards = frozenset[tuple[str, int]]  # Predicates, each with the way that its Switch must go.


def node_of(edge: str) -> str:
    """Return the node in `^node`, `node:1`, or a function's `node:argument:1`."""
    return edge.removeprefix("^").partition(":")[0]


def in_order(
    roots: Iterable[str], needs: Callable[[str], Iterable[str]], done: Container[str]
) -> Iterator[str]:
    """Yield each node after those that it needs. The caller adds each to `done`."""
    path: dict[str, Iterator[str]] = {"": iter(roots)}
    while path:
        name = next(reversed(path))
        following = next((other for other in path[name] if other not in done), None)
        if following in path:
            raise ModelError(f"The graph has a cycle through the node {following!r}.", AGAIN)
        if following is not None:
            path[following] = iter(needs(following))
            continue
        path.popitem()
        if name and name not in done:
            yield name


@dataclass
class Carried:
    """One variable of a loop, as the nodes that it passes through."""

    enter: Message
    merge: Message
    following: str  # The edge with its next value.
    switches: list[str] = field(default_factory=list)
    exits: list[str] = field(default_factory=list)


@dataclass
class Loop:
    name: str
    condition: str = ""
    variables: list[Carried] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)


@dataclass
class Choice:
    predicate: str
    is_case: bool
    merges: list[Message]
    branches: list[list[str]]  # For each way, the edge that each Merge takes.
    needs: list[str]


class Dataflow:
    """A graph's nodes, or a function's."""

    def __init__(self, nodes: Iterable[Message]) -> None:
        self.nodes: dict[str, Message] = {}
        for node in nodes:
            if node.name in self.nodes or not node.name:
                raise ModelError(f"The node name {node.name!r} is empty or used twice.", AGAIN)
            check_form(node)
            self.nodes[node.name] = node
        self._guards: dict[str, _Guards] = {}

    def find(self, name: str) -> Message:
        if name not in self.nodes:
            raise ModelError(
                f"The graph reads the node {name!r}, which it does not have.",
                "The file is truncated or invalid: download or export the model again.",
            )
        return self.nodes[name]

    def predicate(self, switch: Message) -> str:
        edge: str = switch.input[1]
        while (node := self.nodes.get(node_of(edge))) and node.op == "Identity":
            edge = node.input[0]
        return edge.removesuffix(":0") if edge.count(":") == 1 else edge

    def loop(self, leaving: Message) -> Loop:
        if leaving.name not in self._loops:
            raise self.irregular(leaving)
        return self._loops[leaving.name]

    def choice(self, merge: Message) -> Choice:
        if merge.name not in self._choices:
            raise self.irregular(merge)
        return self._choices[merge.name]

    def irregular(self, node: Message) -> ModelError:
        return ModelError(
            f"{node.op} node {node.name!r} is not part of a whole tf.cond or tf.while_loop.",
            hint="Choose outputs that lie outside the branch or the loop, or export the model "
            "with TensorFlow 2's control flow.",
        )

    @cached_property
    def _loops(self) -> Mapping[str, Loop]:
        """The loops, by the names of their Exit nodes."""
        frames: dict[str, Loop] = {}
        carried: dict[str, tuple[Loop, Carried]] = {}  # By Merge, and then by Switch as well.
        for enter in self._of(_ENTERS):
            frame = attribute(enter, "frame_name", "")
            frames.setdefault(frame, Loop(frame)).needs += map(node_of, enter.input)
        for merge in self._of(MERGES):
            sides = [self.find(node_of(edge)) for edge in _data(merge)]
            enters, nexts = ([n for n in sides if n.op in ops] for ops in (_ENTERS, _NEXT))
            if len(sides) == 2 and enters and nexts:
                loop = frames[attribute(enters[0], "frame_name", "")]
                loop.variables.append(Carried(enters[0], merge, nexts[0].name))
                carried[merge.name] = loop, loop.variables[-1]
        for switch in self._of(SWITCHES):
            found = carried.get(node_of(switch.input[0]))
            if found and self.find(node_of(switch.input[1])).op == "LoopCond":
                carried[switch.name] = found
                found[0].condition = switch.input[1]
                found[1].switches.append(switch.name)
        loops = {}
        for leaving in self._of(EXITS):
            if (found := carried.get(node_of(leaving.input[0]))) and found[0].condition:
                loops[leaving.name] = found[0]
                found[1].exits.append(leaving.name)
        return loops

    @cached_property
    def _choices(self) -> Mapping[str, Choice]:
        """The choices, by the names of their Merge nodes. Merges that share work are one choice."""
        for name in in_order(self.nodes, self._forward_needs, self._guards):
            self._guards[name] = self._guards_of(self.nodes[name])
        choices: dict[str, Choice] = {}
        users: dict[tuple[str, str], str] = {}  # By predicate and node, a Merge that needs it.
        for merge in self._of(MERGES):
            if (found := self._ways(merge)) is None:
                continue
            choice, work = self._choice_of(merge, *found)
            others = (users.setdefault((choice.predicate, name), merge.name) for name in work)
            for other in [choices[name] for name in others if name != merge.name]:
                if other.merges[0] not in choice.merges:
                    choice.merges += other.merges
                    choice.needs += other.needs
                    for edges, more in zip(choice.branches, other.branches, strict=True):
                        edges += more
            choices.update({node.name: choice for node in choice.merges})
        return choices

    def _choice_of(
        self, merge: Message, predicate: str, edges: list[str]
    ) -> tuple[Choice, list[str]]:
        """Return the choice of one Merge, and the nodes in its branches that do any work."""
        choice = Choice(predicate, False, [merge], [[edge] for edge in edges], [])
        names, work = dict.fromkeys(map(node_of, edges)), []
        pending = list(names)
        for name in pending:
            node = self.nodes.get(name)
            opens = node is not None and node.op in SWITCHES and self.predicate(node) == predicate
            if node is None or not (opens or any(p == predicate for p, _ in self._guards[name])):
                choice.needs.append(name)
                continue
            choice.is_case |= opens and node.op == "_SwitchN"
            work += [name] if not opens and node.op not in ("Const", "Identity", "NoOp") else []
            fresh = dict.fromkeys(n for n in map(node_of, node.input) if n not in names)
            names |= fresh
            pending += fresh
        return choice, work

    def _forward_needs(self, name: str) -> Iterator[str]:
        others = map(node_of, self.nodes[name].input)
        return (n for n in others if n in self.nodes and self.nodes[n].op not in _NEXT)

    def _guards_of(self, node: Message) -> _Guards:
        guards = frozenset().union(*map(self._edge_guards, node.input))
        found = self._ways(node) if node.op in MERGES else None
        return frozenset(guard for guard in guards if not found or guard[0] != found[0])

    def _edge_guards(self, edge: str) -> _Guards:
        node = self.nodes.get(node_of(edge))
        if node is None or node.op in _NEXT:
            return frozenset()
        guards = self._guards[node.name]
        if edge.startswith("^") or node.op not in SWITCHES:
            return guards
        predicate = self.predicate(node)
        chooser = self.nodes.get(node_of(predicate))
        if chooser and chooser.op == "LoopCond":
            return guards
        *_, last = ["0", *edge.split(":")[1:]]
        way = 1 if ":output_true:" in edge else int(last)
        return guards | {(predicate, way)}

    def _ways(self, merge: Message) -> tuple[str, list[str]] | None:
        """Return the predicate that chooses among a Merge's inputs, and those in its order."""
        edges: dict[str, dict[int, str]] = defaultdict(dict)
        for edge in _data(merge):
            for predicate, way in sorted(self._edge_guards(edge)):
                edges[predicate][way] = edge
        ways = range(len(_data(merge)))
        for predicate, by_way in edges.items():
            if len(ways) > 1 and by_way.keys() == set(ways):
                return predicate, [by_way[way] for way in ways]
        return None

    def _of(self, ops: Container[str]) -> list[Message]:
        return [node for node in self.nodes.values() if node.op in ops]


def _data(node: Message) -> list[str]:
    return [edge for edge in node.input if not edge.startswith("^")]
