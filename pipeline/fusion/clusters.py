"""Turns each run of framework nodes into one function node.

A run is consecutive in an order in which the nodes can run, so no path leaves it and comes back,
and joining it can never make a cycle.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from graphkiln.pipeline.frameworks import Framework
from graphkiln.pipeline.graph.model import OWN_DOMAIN, Graph, Node
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.description import Fusion
from graphkiln.store import Store


def cluster_framework_nodes(
    graph: Graph, framework: Framework, min_size: int | None, store: Store
) -> list[Fusion]:
    """With no `min_size`, every node becomes a function of its own. The graph must be linked."""
    nodes, log = [], []
    for run in _runs(graph.nodes, framework):
        if run[0].engine != "framework":
            nodes += run
            continue
        joined = min_size is not None and len(run) >= min_size
        functions = [_function(part, framework, store) for part in ([run] if joined else zip(run))]
        nodes += functions
        if len(run) > 1 and min_size is not None:
            reason = "" if joined else f"it has fewer than {min_size} nodes"
            log.append(Fusion("framework_clusters", sum((n.sources for n in run), ()), reason))
    graph.nodes = nodes
    return log


def _runs(nodes: Sequence[Node], framework: Framework) -> Iterator[list[Node]]:
    def kind(node: Node) -> object:
        return node.engine == "framework" and (node if framework.stands_alone(node) else True)

    return (list(run) for _, run in groupby(nodes, key=kind))


def _function(members: Sequence[Node], framework: Framework, store: Store) -> Node:
    inside = {inner for node in members for inner in Graph([], [], [node]).all_nodes()}
    outputs = [
        value
        for node in members
        for value in node.results
        if value.is_output or not inside.issuperset(value.readers)
    ] or members[-1].results
    inputs = [v for v in Graph([], outputs, list(members)).outer_values() if not v.constant]
    function = Graph(inputs, outputs, list(members))
    data = Weight.of(np.frombuffer(framework.serialise(function), np.uint8), store)
    attributes = {"function": data, "marks": {}}
    node = Node("Function", [*inputs], [*outputs], attributes, members[0].name, OWN_DOMAIN)
    node.sources = tuple(name for member in members for name in member.sources)
    node.binds = tuple(symbol for member in members for symbol in member.binds)
    node.engine = "framework"
    return node
