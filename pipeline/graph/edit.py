"""Whole-graph edits that every stage needs: linking, sorting, replacing and pruning."""

import copy
import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.runtime.errors import ModelError


def link(graph: Graph) -> None:
    """Set each value's producer and readers, in nested graphs too.

    An outer value that a subgraph uses counts the subgraph's owner among its readers as well.
    """
    graphs = list(graph.all_graphs())
    reads = [(node, node.reads) for inner in graphs for node in inner.nodes]
    ports = (value for inner in graphs for value in (*inner.inputs, *inner.outputs))
    touched = (value for node, values in reads for value in (*values, *node.results))
    for value in (*ports, *touched):
        value.producer, value.readers, value.is_output = None, [], False
    for node, values in reads:
        for value in values:
            value.readers.append(node)
        for value in node.results:
            value.producer = node
    for inner in graphs:
        for value in inner.outputs:
            value.is_output = True


def sort(graph: Graph) -> None:
    """Put the nodes in an order in which they can run, as near to their present one as can be."""
    maker = {value: n for n, node in enumerate(graph.nodes) for value in node.results}
    needs = [{maker[v] for v in node.reads if v in maker} for node in graph.nodes]
    if all(earlier < n for n, needed in enumerate(needs) for earlier in needed):
        return
    followers: list[list[int]] = [[] for _ in needs]
    for n, needed in enumerate(needs):
        for earlier in needed:
            followers[earlier].append(n)
    ready = [n for n, needed in enumerate(needs) if not needed]
    order = []
    while ready:
        order.append(n := heapq.heappop(ready))
        for follower in followers[n]:
            needs[follower].remove(n)
            if not needs[follower]:
                heapq.heappush(ready, follower)
    if len(order) < len(needs):
        raise _cycle_error(graph, needs)
    graph.nodes = [graph.nodes[n] for n in order]


def _cycle_error(graph: Graph, needs: list[set[int]]) -> ModelError:
    path: dict[int, None] = {}
    n = next(n for n, needed in enumerate(needs) if needed)
    while n not in path:
        path[n] = None
        n = min(needs[n])
    cycle = list(path)[list(path).index(n) :]
    names = " -> ".join(repr(graph.nodes[n].name) for n in reversed(cycle[:8]))
    return ModelError(
        f"The graph has a cycle through the nodes {names}.",
        hint="No node may depend on its own result. Export the model again; repetition needs Loop.",
    )


def replace_reads(node: Node, replacements: Mapping[Value, Value]) -> None:
    """Make a node, and the graphs nested in it, read other values."""
    node.inputs = [value and replacements.get(value, value) for value in node.inputs]
    for graph in node.subgraphs:
        for inner in graph.nodes:
            replace_reads(inner, replacements)
        graph.outputs = [replacements.get(value, value) for value in graph.outputs]


def clone(graph: Graph, copies: dict[Value, Value] | None = None) -> Graph:
    """Copy a graph's nodes and the values that it defines. Outer values stay shared."""
    copies = {} if copies is None else copies
    for value in (*graph.inputs, *(value for node in graph.nodes for value in node.results)):
        copies[value] = copy.copy(value)

    def mapped(values: Sequence[Any]) -> list[Any]:
        return [copies.get(value, value) for value in values]

    nodes = [
        replace(
            node,
            inputs=mapped(node.inputs),
            outputs=mapped(node.outputs),
            attributes={
                name: clone(item, copies) if isinstance(item, Graph) else item
                for name, item in node.attributes.items()
            },
        )
        for node in graph.nodes
    ]
    return Graph(mapped(graph.inputs), mapped(graph.outputs), nodes)


def prune(graph: Graph, keep: Callable[[Node], bool] = lambda node: False) -> None:
    """Remove the nodes that no output depends on."""
    live = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if keep(node) or not live.isdisjoint(node.results):
            for inner in node.subgraphs:
                prune(inner, keep)
            live.update(node.reads)
            kept.append(node)
    graph.nodes = kept[::-1]
