"""A function of one byte has 256 results, which can be worked out at compile time."""

from dataclasses import dataclass

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir.trace import tracing
from graphkiln.pipeline.engines.cpu.patterns.quantized import BYTES
from graphkiln.pipeline.engines.rule import is_op, needed_elsewhere
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.ops.lower import lower_graph

FROM_BYTES = (
    "DequantizeLinear",
    *(f"com.microsoft.QLinear{op}" for op in ("Sigmoid", "LeakyRelu", "Add", "Mul")),
)
_COSTLY = (
    *("Sigmoid", "Tanh", "Erf", "Exp", "Log", "Sqrt", "Gelu", "Elu", "Selu", "Celu", "Mish"),
    *("Softplus", "HardSigmoid", "HardSwish", "com.microsoft.Gelu", "com.microsoft.QLinearSigmoid"),
)
_CHEAP = ("QuantizeLinear", "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "LeakyRelu", "Clip")
_MOST_NODES = 32  # GELU, with a pair of conversions after each of its operators, takes 15.


@dataclass(frozen=True)
class ByteFunction:
    """Nodes that make bytes of `source` alone, and nothing else that is needed."""

    source: Value
    nodes: list[Node]

    @property
    def result(self) -> Value:
        return self.nodes[-1].output

    @property
    def is_costly(self) -> bool:
        return any(is_op(node, *_COSTLY) for node in self.nodes)

    @property
    def leaves_readers(self) -> bool:
        return needed_elsewhere([self.source], self.nodes)

    def table(self) -> list[int]:
        """Return its results, from that for the least byte up."""
        assert self.source.dtype
        with tracing(self.nodes[0]):
            codes = ir.constant(np.arange(256) + self.source.dtype.limits[0], self.source.dtype)
            table = ir.known(*lower_graph(Graph([self.source], [self.result], self.nodes), [codes]))
        assert table is not None
        return [int(code) for code in table.flat]


def match_byte_function(source: Value) -> ByteFunction | None:
    """Find the longest function of a value."""
    nodes: list[Node] = []
    best: list[Node] = []
    while len(nodes) < _MOST_NODES and (node := _next_node([source, *(n.output for n in nodes)])):
        nodes.append(node)
        inner = (earlier.output for earlier in nodes[:-1])
        if node.output.dtype in BYTES and not needed_elsewhere(inner, nodes):
            best = list(nodes)
    return ByteFunction(source, best) if best and source.dtype in BYTES else None


def _next_node(known: list[Value]) -> Node | None:
    for node in (reader for value in known for reader in value.readers):
        if not is_op(node, *FROM_BYTES, *_COSTLY, *_CHEAP):
            continue
        on_integers = node.op in _CHEAP and node.input(0).dtype in BYTES  # These can fail.
        scalars = all(v in known or (v.constant and v.constant.size == 1) for v in node.reads)
        alike = node.output.shape == known[0].shape and not node.attributes.get("block_size")
        if scalars and alike and not on_integers and node.output not in known:
            return node
    return None
