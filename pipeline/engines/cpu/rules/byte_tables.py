"""A function of one byte has 256 results, which can be worked out at compile time."""

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir.trace import tracing
from graphkiln.pipeline.engines.cpu.fused.plain import ByteTable
from graphkiln.pipeline.engines.cpu.patterns.quantized import BYTES
from graphkiln.pipeline.engines.rule import Fuse, fusion, is_op, needed_elsewhere
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.ops.lower import lower_graph

_FROM_BYTES = (
    "DequantizeLinear",
    *(f"com.microsoft.QLinear{op}" for op in ("Sigmoid", "LeakyRelu", "Add", "Mul")),
)
_COSTLY = (
    *("Sigmoid", "Tanh", "Erf", "Exp", "Log", "Sqrt", "Gelu", "Elu", "Selu", "Celu", "Mish"),
    *("Softplus", "HardSigmoid", "HardSwish", "com.microsoft.Gelu", "com.microsoft.QLinearSigmoid"),
)
_CHEAP = ("QuantizeLinear", "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "LeakyRelu", "Clip")
_MOST_NODES = 32  # GELU, with a pair of conversions after each of its operators, takes 15.


@fusion(*_FROM_BYTES)
def byte_table(first: Node) -> Fuse | None:
    """Replace a quantized activation function, however it is spelled, by a table."""
    source = first.input(0)
    covers = _longest_function(source) if source.dtype in BYTES else []
    if not any(is_op(node, *_COSTLY) for node in covers):
        return None
    result = covers[-1].output
    assert source.dtype
    assert result.dtype
    with tracing(first):
        codes = ir.constant(np.arange(256) + source.dtype.limits[0], source.dtype)
        table = ir.known(*lower_graph(Graph([source], [result], covers), [codes]))
    assert table is not None
    return Fuse(ByteTable(source, table.ravel().tolist(), result.dtype), covers)


def _longest_function(source: Value) -> list[Node]:
    """Return the most nodes that make bytes of `source` alone, and nothing else that is needed."""
    nodes: list[Node] = []
    best: list[Node] = []
    while len(nodes) < _MOST_NODES and (node := _next_node([source, *(n.output for n in nodes)])):
        nodes.append(node)
        inner = (earlier.output for earlier in nodes[:-1])
        if node.output.dtype in BYTES and not needed_elsewhere(inner, nodes):
            best = list(nodes)
    return best


def _next_node(known: list[Value]) -> Node | None:
    for node in (reader for value in known for reader in value.readers):
        if not is_op(node, *_FROM_BYTES, *_COSTLY, *_CHEAP):
            continue
        on_integers = node.op in _CHEAP and node.input(0).dtype in BYTES  # These can fail.
        scalars = all(v in known or (v.constant and v.constant.size == 1) for v in node.reads)
        alike = node.output.shape == known[0].shape and not node.attributes.get("block_size")
        if scalars and alike and not on_integers and node.output not in known:
            return node
    return None
