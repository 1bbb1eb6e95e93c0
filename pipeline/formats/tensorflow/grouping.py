"""Decides which nodes stay with the leftovers, and orders them so that their runs are long."""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from graphlib import TopologicalSorter

from graphkiln.pipeline.formats.tensorflow.nodes import definition_of, tokens
from graphkiln.pipeline.formats.tensorflow.protos import type_attributes
from graphkiln.pipeline.formats.tensorflow.tensors import kind_of
from graphkiln.pipeline.graph.dtypes import BY_NAME
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.reach import reach

_DATASET = re.compile(r".*Dataset(V\d+)?")
_HEAVY = re.compile(r"While|Einsum|.*MatMul.*|.*Conv[23][Dd].*")
_DATA = re.compile("float|int8|int16")  # Activations, pixels and samples of sound.

_Edges = Mapping[Node, list[Node]]


def group_leftovers(graph: Graph) -> None:
    """Work on one graph, not on those inside it."""
    makers = {value: node for node in graph.nodes for value in node.results}
    before = {node: [makers[v] for v in node.reads if v in makers] for node in graph.nodes}
    after: dict[Node, list[Node]] = defaultdict(list)
    for node, earlier in before.items():
        for other in earlier:
            after[other].append(node)
    for node in graph.nodes:
        kinds = {kind_of(value) for value in (*node.reads, *node.results)}
        if odd := sorted(kinds - {"", "variant", *BY_NAME}):
            node.unsupported = node.unsupported or f"it works on {odd[0]} tensors"
    if leftovers := [node for node in graph.nodes if node.unsupported]:
        # Crossing to native code and back costs more than the arithmetic on indices would save.
        for node in _between(leftovers, before, after, _is_bookkeeping):
            node.unsupported = (
                node.unsupported or "it only passes indices between TensorFlow's nodes"
            )
        _tie(graph.nodes, makers, before, after)
        graph.nodes = _ordered(graph.nodes, before)


def _is_bookkeeping(node: Node) -> bool:
    """Tell whether a node does only light work, on the types that indices and flags have."""
    return not any(
        _HEAVY.fullmatch(inner.op) or any(map(_DATA.search, type_attributes(definition_of(inner))))
        for inner in Graph([], [], [node]).all_nodes()
    )


def _between(
    ends: Collection[Node], before: _Edges, after: _Edges, passable: Callable[[Node], bool]
) -> set[Node]:
    """Return the ends, and the nodes on the paths from one of them to another."""
    later = set(reach(ends, lambda node: filter(passable, after[node])))
    return set(reach(ends, lambda node: filter(later.__contains__, before[node])))


def _tie(
    nodes: Sequence[Node], makers: Mapping[Value, Node], before: _Edges, after: _Edges
) -> None:
    """Tie together the nodes that share what cannot leave a function, and those between them.

    With an edge back from each of them to the maker, those are the nodes on a cycle through it.
    """
    shared = set()
    for node in nodes:
        for value in node.reads:
            if (maker := makers.get(value)) and _binds(maker, value, node):
                shared.add(maker)
                before[maker].append(node)
                after[node].append(maker)
    for maker in (node for node in nodes if node in shared and not node.tie):
        for member in _between([maker], before, after, lambda _: True):
            member.tie = maker.name
            member.unsupported = member.unsupported or "it lies between the uses of one resource"


def _binds(maker: Node, value: Value, reader: Node) -> bool:
    if value.by_reference:
        return bool(tokens(reader.outputs))
    return kind_of(value) == "resource" or bool(_DATASET.fullmatch(maker.op))


def _ordered(nodes: Sequence[Node], before: _Edges) -> list[Node]:
    """Take all the native nodes that can run, then all the leftovers, and so on in turn."""
    units: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        units[node.tie or node].append(node)
    members = list(units.values())
    place = {node: n for n, unit in enumerate(members) for node in unit}
    sorter = TopologicalSorter[int]()
    for n, unit in enumerate(members):
        sorter.add(n, *{place[earlier] for node in unit for earlier in before[node]} - {n})
    sorter.prepare()
    ready: tuple[list[int], list[int]] = [], []
    order, turn = [], False
    while sorter.is_active():
        for n in sorter.get_ready():
            heapq.heappush(ready[bool(members[n][0].unsupported)], n)
        turn ^= not ready[turn]
        order += members[n := heapq.heappop(ready[turn])]
        sorter.done(n)
    return order
