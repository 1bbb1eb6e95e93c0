"""Imports control flow of either version as If, Case and While nodes with subgraphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from graphkiln.pipeline.formats.tensorflow import protos
from graphkiln.pipeline.formats.tensorflow.checks import make_flag, passed
from graphkiln.pipeline.formats.tensorflow.nodes import constant_way, data, make_node, tokens
from graphkiln.pipeline.formats.tensorflow.protos import REFERENCE, TYPE_NAMES, Message, attribute
from graphkiln.pipeline.formats.tensorflow.scopes import Bound, Scope, Tokens, joined
from graphkiln.pipeline.formats.tensorflow.tensors import AGAIN, declare
from graphkiln.pipeline.formats.tensorflow.walker import Walker
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.errors import ModelError

Part = Callable[[Scope, Sequence[Value]], Bound]
"""Imports a branch, a condition or a body into a scope, given the loop's variables."""


def functional_choice(
    walker: Walker, scope: Scope, name: str, node: Message, inputs: list[Value], after: Tokens
) -> Bound:
    is_case = node.op.endswith("Case")
    two_ways = [attribute(node, "else_branch"), attribute(node, "then_branch")]

    def branch(function: Message, inner: Scope, _: Sequence[Value]) -> Bound:
        return walker.call(inner, function, name, inputs[1:], after)

    branches = [
        partial(branch, f) for f in (attribute(node, "branches", []) if is_case else two_ways)
    ]
    choice = _Structure(walker, scope, name, attribute(node, "Tout", []), after)
    return choice.choose(inputs[0], branches, is_case, shapes=attribute(node, "output_shapes", []))


def functional_loop(
    walker: Walker, scope: Scope, name: str, node: Message, inputs: list[Value], after: Tokens
) -> Bound:
    def part(key: str, inner: Scope, state: Sequence[Value]) -> Bound:
        return walker.call(inner, attribute(node, key), f"{name}/{key}", state)

    loop = _Structure(walker, scope, name, attribute(node, "T", []), after)
    return loop.repeat(inputs, partial(part, "cond"), partial(part, "body"))


FUNCTIONAL = {
    **dict.fromkeys(["If", "StatelessIf", "Case", "StatelessCase"], functional_choice),
    **dict.fromkeys(["While", "StatelessWhile"], functional_loop),
}


def switch(scope: Scope, node: Message, inputs: list[Value], after: Tokens) -> Bound:
    is_case = node.op == "_SwitchN"
    count = attribute(node, "num_outs", 2)
    arguments = () if is_case else ("output_false", "output_true")
    if scope.flow.predicate(node) in scope.decided:
        return Bound([inputs[0]] * count, after, arguments)
    if (taken := constant_way(inputs[1], count, is_case)) is None:
        raise scope.flow.irregular(node)
    return Bound([inputs[0] if way == taken else None for way in range(count)], after, arguments)


def raise_choice(walker: Walker, scope: Scope, merge: Message) -> Bound:
    """Import all the Merge nodes of one tf.cond, and return this one's outputs."""
    choice = scope.flow.choice(merge)

    def branch(way: int, inner: Scope, _: Sequence[Value]) -> Bound:
        inner = replace(inner.inner(choice.predicate), nodes=inner.nodes)
        edges = choice.branches[way]
        walker.walk(inner, edges)
        places = [list(node.input).index(e) for node, e in zip(choice.merges, edges, strict=True)]
        indices = [Value.holding("value_index", Weight.of(np.array(n, np.int32))) for n in places]
        return Bound([*inner.values(edges), *indices], inner.after(edges))

    walker.walk(scope, [choice.predicate])
    count = len(choice.merges)
    types = [attribute(node, "T", 0) for node in choice.merges]
    types += [protos.TYPE_CODES["int32"]] * count
    name = walker.name(scope.prefix + choice.merges[-1].name)
    structure = _Structure(walker, scope, name, types, scope.after(choice.needs))
    branches = [partial(branch, way) for way in range(len(choice.branches))]
    result = structure.choose(scope.value(choice.predicate), branches, choice.is_case)
    for n, node in enumerate(choice.merges):
        scope.bound[node.name] = Bound(
            result.outputs[n::count], result.after, ("output", "value_index")
        )
    return scope.bound[merge.name]


def raise_loop(walker: Walker, scope: Scope, leaving: Message) -> Bound:
    """Import the loop that an Exit node belongs to, and return that node's output."""
    loop = scope.flow.loop(leaving)

    def part(edges: list[str], inner: Scope, state: Sequence[Value]) -> Bound:
        for variable, value in zip(loop.variables, state, strict=True):
            for name in (variable.merge.name, *variable.switches):
                inner.bound[name] = Bound([value, value])
        walker.walk(inner, edges)
        return Bound(inner.values(edges), inner.after(edges))

    initial = [scope.value(variable.enter.input[0]) for variable in loop.variables]
    types = [attribute(variable.merge, "T", 0) for variable in loop.variables]
    name = walker.name(scope.prefix + (loop.name or leaving.name))
    result = _Structure(walker, scope, name, types, scope.after(loop.needs)).repeat(
        initial,
        partial(part, [loop.condition]),
        partial(part, [variable.following for variable in loop.variables]),
    )
    for variable, value in zip(loop.variables, result.outputs, strict=True):
        scope.bound.update(dict.fromkeys(variable.exits, Bound([value], result.after)))
    return scope.bound[leaving.name]


@dataclass
class _Subgraph:
    """A part as it has been imported, before the checks in it are given a way out."""

    scope: Scope
    inputs: list[Value]
    outputs: list[Value]
    flags: list[Value]
    tokens: list[Value]

    def finish(self) -> Graph:
        graph = Graph(self.inputs, self.outputs + self.tokens, self.scope.nodes)
        edit.prune(graph)
        return graph


class _Structure:
    def __init__(
        self, walker: Walker, scope: Scope, name: str, types: Sequence[int], after: Tokens
    ) -> None:
        self._walker, self._scope, self._name, self._after = walker, scope, name, after
        self._kinds = [TYPE_NAMES.get(code % REFERENCE, "unknown") for code in types]

    def choose(
        self,
        selector: Value,
        branches: Sequence[Part],
        is_case: bool,
        shapes: Sequence[Message] = (),
    ) -> Bound:
        """An If's branches are in the order of its predicate's values: false comes first."""
        if (way := constant_way(selector, len(branches), is_case)) is not None:
            result = branches[way](self._scope, [])
            return replace(result, after=joined([self._after, result.after]))
        parts = [self._import(part, [], len(self._kinds)) for part in branches]
        outputs, flags = self._values(self._name), self._flags(parts)
        definition = protos.NodeDef(op="Case" if is_case else "If")
        declared = definition.attr["_output_shapes"].list.shape
        declared.extend(shapes)
        if flags:
            for _ in outputs[len(shapes) :]:
                declared.add(unknown_rank=True)
            declared.add()
            for part in parts:
                part.outputs.append(self._walker.join(part.scope, part.flags))
        graphs = {f"branch{n}": part.finish() for n, part in enumerate(parts)}
        node = make_node(self._name, definition, [selector], outputs + flags, **graphs)
        return Bound(outputs, (*self._add(node), *flags))

    def repeat(self, initial: Sequence[Value], condition: Part, body: Part) -> Bound:
        """What the body never changes is read from outside: weights and handles, above all."""
        if len(initial) != len(self._kinds):
            raise self._misfit()
        parts = {}
        for key, part, count in ("cond", condition, 1), ("body", body, len(initial)):
            pairs = zip(initial, self._values(f"{self._name}/{key}/input"), strict=True)
            state = [value if value in self._walker.variables else own for value, own in pairs]
            parts[key] = self._import(part, state, count)
        if flags := self._flags([*parts.values()]):
            self._carry_flag(parts["cond"], parts["body"])
        graphs = {key: part.finish() for key, part in parts.items()}
        given, made = graphs["body"].inputs, graphs["body"].outputs
        fixed = {n for n, value in enumerate(given[: len(initial)]) if made[n] is value}
        for graph in graphs.values():
            replacements = {graph.inputs[n]: initial[n] for n in fixed}
            edit.replace_reads(Node("", [], [], {"graph": graph}), replacements)
            graph.inputs = _without(graph.inputs, fixed)
        graphs["body"].outputs = _without(graphs["body"].outputs, fixed)
        outputs = [initial[n] if n in fixed else v for n, v in enumerate(self._values(self._name))]
        first, last = _without(initial, fixed), _without(outputs, fixed)
        first += [passed() for _ in flags]
        node = make_node(self._name, protos.NodeDef(op="While"), first, last + flags, **graphs)
        return Bound(outputs, (*self._add(node), *flags))

    def _flags(self, parts: Sequence[_Subgraph]) -> list[Value]:
        """Return the flag that stands for the checks in these parts, if they hold any."""
        return [make_flag(self._name)] if any(part.flags for part in parts) else []

    def _carry_flag(self, condition: _Subgraph, body: _Subgraph) -> None:
        """Give a loop one more variable, which says that the checks so far have passed."""
        walker = self._walker
        condition.inputs.append(make_flag(f"{self._name}/cond"))
        condition.outputs[0] = walker.delay(condition.scope, condition.outputs[0], condition.flags)
        body.inputs.append(make_flag(f"{self._name}/body"))
        body.outputs.append(walker.join(body.scope, [body.inputs[-1], *body.flags]))

    def _values(self, name: str) -> list[Value]:
        return [Value(f"{name}:{n}", declared=declare(kind)) for n, kind in enumerate(self._kinds)]

    def _import(self, part: Part, inputs: list[Value], output_count: int) -> _Subgraph:
        inner = self._scope.inner()
        result = part(inner, inputs)
        outputs = [value for value in result.outputs if value is not None]
        if len(outputs) != output_count:
            raise self._misfit()
        made = {value for node in inner.nodes for value in node.results}
        own = [value for value in result.after if value in made]
        changes = [token for token in own if token in self._walker.changes]
        return _Subgraph(inner, inputs, outputs, data(own), changes)

    def _add(self, node: Node) -> Tokens:
        inside = [t for inner in Graph([], [], [node]).all_nodes() for t in tokens(inner.outputs)]
        changes = not self._walker.changes.isdisjoint(inside) if inside else None
        node.unsupported = "it holds operators with state" if inside else ""
        return self._walker.add(self._scope, node, self._after, changes)

    def _misfit(self) -> ModelError:
        return ModelError(f"Node {self._name!r} does not fit its functions.", AGAIN)


def _without(values: Sequence[Value], positions: set[int]) -> list[Value]:
    return [value for n, value in enumerate(values) if n not in positions]
