"""Finds how a constant matrix is stored, behind the nodes that transpose and widen it."""

from graphkiln.pipeline.engines.cpu.fused.linear import Matrix
from graphkiln.pipeline.engines.cpu.patterns.quantized import BYTES, scaled_axis
from graphkiln.pipeline.engines.rule import producer
from graphkiln.pipeline.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8
from graphkiln.pipeline.graph.model import Node, Value


def stored_matrix(
    value: Value, *, transposed: bool, zero_points: bool = False
) -> tuple[Matrix[Value], list[Node]]:
    """Look behind a weight. Zero points other than 0 are taken only if `zero_points` allows."""
    covers: list[Node] = []
    while node := producer(value, "Transpose", "Cast", "DequantizeLinear"):
        source = node.input(0)
        if not source.is_weight:
            break
        if node.op == "Transpose":
            transposed ^= list(node.attributes.get("perm", [1, 0])) == [1, 0]
        elif node.op == "DequantizeLinear":
            zeros = node.optional_input(2)
            centred = source.dtype is INT8 and (zeros is None or zeros.is_zero)
            if not (_is_by_column(node, transposed) and (zero_points or centred)):
                break
            return Matrix(source, transposed, node.input(1), zeros), [node, *covers]
        elif value.dtype is not FLOAT32 or source.dtype not in (FLOAT16, BFLOAT16):
            break
        value, covers = source, [node, *covers]
    return Matrix(value, transposed), covers


def _is_by_column(dequantize: Node, transposed: bool) -> bool:
    if dequantize.input(0).dtype not in BYTES or dequantize.attributes.get("block_size"):
        return False
    if {dequantize.input(1).dtype, dequantize.output.dtype} != {FLOAT32}:
        return False
    constant = all(value.is_weight for value in dequantize.reads)
    return constant and scaled_axis(dequantize) in (None, 0 if transposed else 1)
