"""A model that each run tells which of its nodes are narrow, so that a plan needs no build.

Each node is there twice: narrowed as in any build, and in fp32. An input picks one result.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from graphkiln.pipeline.formats.reference import Arrays
from graphkiln.pipeline.graph.dtypes import BOOL, FLOAT32
from graphkiln.pipeline.graph.model import GearGraph, Node, Value
from graphkiln.pipeline.preprocess.building import standard_node

_ONE = "~one"


def add_switches(names: Collection[str], gear: GearGraph) -> None:
    """Give the gear the inputs that `switch_feeds` fills. Every gear gets them all."""
    one = Value(_ONE, FLOAT32)
    switches = {name: Value(_switch(name), BOOL) for name in names}
    gear.graph.inputs += [one, *switches.values()]
    for graph in list(gear.graph.all_graphs()):
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            switch = switches.get(node.sources[0]) if node.sources else None
            if switch and node.outputs[0] and node.output.dtype is FLOAT32 and not node.subgraphs:
                graph.nodes += _doubled(node, switch, one)
            else:
                graph.nodes.append(node)


def switch_feeds(names: Collection[str], narrow: Collection[str]) -> Arrays:
    switches = {_switch(name): np.asarray(name in narrow) for name in names}
    return {_ONE: np.asarray(1, np.float32), **switches}


def _switch(name: str) -> str:
    return f"{name}~narrow"


def _doubled(node: Node, switch: Value, one: Value) -> Iterator[Node]:
    def like(value: Value | None, role: str) -> Value | None:
        return value and Value(f"{value.name}~{role}", value.dtype, value.shape)

    result, name = node.output, f"{node.name}~exact"
    outputs = [like(result, "exact"), *node.outputs[1:]]
    exact = replace(node, inputs=[*node.inputs], outputs=outputs, name=name, sources=())
    exact.attributes = dict(node.attributes)  # Narrowing edits the other's, such as Gemm's transB.
    yield exact
    node.outputs = [like(value, "rounded") for value in node.outputs]
    # With an input of its own, the narrow node is not taken for a repeat of the other.
    for position, value in enumerate(node.inputs):
        if value and value.dtype is FLOAT32 and not value.is_weight:
            node.inputs[position] = own = Value(f"{node.name}~own", FLOAT32, value.shape)
            yield standard_node("Mul", [value, one], own)
            break
    yield node
    yield standard_node("Where", [switch, node.output, exact.output], result)
