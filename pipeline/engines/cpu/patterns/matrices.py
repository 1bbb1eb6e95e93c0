"""Finds how a constant matrix is stored, behind the nodes that transpose and widen it."""

from dataclasses import dataclass

from graphkiln.pipeline.engines.rule import producer
from graphkiln.pipeline.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8
from graphkiln.pipeline.graph.model import Node, Value


@dataclass(frozen=True)
class StoredMatrix:
    """A `[depth, columns]` matrix: `(weights - zero_points) * scales`, or their transpose."""

    weights: Value
    transposed: bool
    covers: tuple[Node, ...] = ()
    scales: Value | None = None  # One, or one for each column; so too the zero points.
    zero_points: Value | None = None


def stored_matrix(value: Value, *, transposed: bool, zero_points: bool = False) -> StoredMatrix:
    """Look behind a weight. Zero points other than 0 are taken only if `zero_points` allows."""
    covers: tuple[Node, ...] = ()
    while node := producer(value, "Transpose", "Cast", "DequantizeLinear"):
        source = node.input(0)
        if not source.is_weight:
            break
        if node.op == "Transpose":
            transposed ^= list(node.attributes.get("perm", [1, 0])) == [1, 0]
        elif node.op == "DequantizeLinear":
            if not _is_by_column(node, transposed):
                break
            zeros = node.optional_input(2)
            centred = zeros is None or (zeros.constant and not zeros.constant.array().any())
            if not (zero_points or (centred and source.dtype is INT8)):
                break
            return StoredMatrix(source, transposed, (node, *covers), node.input(1), zeros)
        elif value.dtype is not FLOAT32 or source.dtype not in (FLOAT16, BFLOAT16):
            break
        value, covers = source, (node, *covers)
    return StoredMatrix(value, transposed, covers)


def _is_by_column(dequantize: Node, transposed: bool) -> bool:
    weights, scales = dequantize.input(0), dequantize.input(1)
    if weights.dtype not in (INT8, UINT8) or dequantize.attributes.get("block_size"):
        return False
    if {scales.dtype, dequantize.output.dtype} != {FLOAT32}:
        return False
    by_column = dequantize.attributes.get("axis", 1) % 2 == (0 if transposed else 1)
    return all(v.is_weight for v in dequantize.reads) and (scales.shape in ((), (1,)) or by_column)
