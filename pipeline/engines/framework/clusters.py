"""Turns each run of framework nodes into one function node.

A run is consecutive in an order in which the nodes can run, so no path leaves it and comes back,
and joining it can never make a cycle.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from graphkiln.pipeline.engines.engine import Framework
from graphkiln.pipeline.graph.model import OWN_DOMAIN, Graph, Node
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.description import FRAMEWORK, Fusion
from graphkiln.runtime.errors import BuildError
from graphkiln.store import Store

FRAMEWORK_CLUSTERS = "framework_clusters"
_MAX_FUNCTION_BYTES = 2**31 - 2**20  # Protobuf's limit.

_Unit = list[Node]
"""One node, or all those of one tie. No rule ever parts it."""


def cluster_nodes(
    graph: Graph,
    framework: Framework,
    min_size: int | None,
    store: Store,
    debugged: Collection[str] = (),
) -> list[Fusion]:
    """With no `min_size`, every node becomes a function of its own. The graph must be linked.

    A run that holds one of the `debugged` source nodes is joined whatever `min_size` says.
    """
    nodes, log = [], []
    for units in _runs(graph.nodes, framework):
        run = [node for unit in units for node in unit]
        if run[0].engine != FRAMEWORK:
            nodes += run
            continue
        sources = tuple(name for node in run for name in node.sources)
        least = 2 if any(name in debugged for name in sources) else min_size
        refusal = _refusal(run, least) if units[1:] else ""
        nodes += [_function(part, framework, store) for part in (units if refusal else [run])]
        if len(run) > 1 and (least is not None or not refusal):
            log.append(Fusion(FRAMEWORK_CLUSTERS, sources, refusal))
    graph.nodes = nodes
    return log


def _runs(nodes: Sequence[Node], framework: Framework) -> Iterator[list[_Unit]]:
    def kind(unit: _Unit) -> object:
        if unit[0].engine != FRAMEWORK:
            return False
        return unit[0] if any(map(framework.stands_alone, unit)) else True

    units = (list(unit) for _, unit in groupby(nodes, key=lambda node: node.tie or node))
    for _, run in groupby(units, key=kind):
        yield from _of_one_opset(run)


def _of_one_opset(units: Iterable[_Unit]) -> Iterator[list[_Unit]]:
    """A function has one version of each domain, and a node may mean something else in another."""
    run: list[_Unit] = []
    versions: dict[str, int] = {}
    for unit in units:
        own = {node.domain: node.version for node in unit}
        if any(versions.get(domain, version) != version for domain, version in own.items()):
            yield run
            run, versions = [], {}
        run.append(unit)
        versions |= own
    yield run


def _refusal(run: Sequence[Node], min_size: int | None) -> str:
    if min_size is None:
        return "clustering is off"
    if len(run) < min_size:
        return f"it has fewer than {min_size} nodes"
    function = _with_boundary(run)
    references = (value for value in (*function.inputs, *function.outputs) if value.by_reference)
    return next((f"the reference {value.name!r} is on its boundary" for value in references), "")


def _with_boundary(members: Sequence[Node]) -> Graph:
    inside = {inner for node in members for inner in Graph([], [], [node]).all_nodes()}
    outputs = [
        value
        for node in members
        for value in node.results
        if value.is_output or not inside.issuperset(value.readers)
    ] or members[-1].results
    inputs = [v for v in Graph([], outputs, list(members)).outer_values() if not v.constant]
    return Graph(inputs, outputs, list(members))


def _function(members: Sequence[Node], framework: Framework, store: Store) -> Node:
    function = _with_boundary(members)
    if sum(v.constant.nbytes for v in function.outer_values() if v.constant) > _MAX_FUNCTION_BYTES:
        raise BuildError(
            f"The function that starts with {members[0].label} holds over 2 GB.",
            hint="Pin fewer nodes to it, or raise min_cluster_size so that each runs alone.",
        )
    data = Weight.of(np.frombuffer(framework.serialise(function), np.uint8), store)
    origins = {
        value: f"{(member.sources or [member.name])[0]}:{n}"  # Inserted Casts have no source.
        for member in members
        for n, value in enumerate(member.outputs)
    }
    marks = {"origins": tuple(origins[v] for v in function.outputs), **framework.marks(function)}
    attributes = {"function": data, "marks": marks}
    name = members[0].name
    node = Node("Function", [*function.inputs], [*function.outputs], attributes, name, OWN_DOMAIN)
    node.sources = tuple(name for member in members for name in member.sources)
    node.binds = tuple(symbol for member in members for symbol in member.binds)
    node.engine = FRAMEWORK
    return node
