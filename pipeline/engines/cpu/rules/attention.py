"""Attention, found from its Softmax outwards."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

from graphkiln.pipeline.engines.cpu.fused.attention import Selection, TiledAttention
from graphkiln.pipeline.engines.rule import (
    Fuse,
    Refuse,
    data_readers,
    fusion,
    has_one_reader,
    is_op,
    needed_elsewhere,
    only_reader,
    producer,
    scalar_constant,
)
from graphkiln.pipeline.graph.dims import Broadcast, Shape
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import Node, Value

_MOST_NODES = 8  # Between the first product and the Softmax.


@dataclass
class _Masks:
    scale: float = 1.0
    selection: Selection[Value] | None = None
    biases: list[Value] = field(default_factory=list)
    shape: Shape | None = None  # That of the scores once they are masked.


@fusion("Softmax")
def attention(softmax: Node) -> Fuse | Refuse | None:
    """Run two products and the masked Softmax between them in tiles, never storing the scores."""
    before, after = _path_from_product(softmax.input(0)), _path_to_product(softmax.output)
    if before is None or after is None:
        return None
    first, last, scores = before[0], after[-1], softmax.output
    axis = softmax.attributes.get("axis", -1 if softmax.version >= 13 else 1)
    if axis % scores.rank != scores.rank - 1:
        return Refuse("the Softmax is not along the keys")
    if scores.dtype is not FLOAT32 or min(v.rank for v in (*first.reads, *last.reads)) < 2:
        return Refuse("its operands are not float32 matrices")
    covers = [*before, softmax, *after]
    inner = [node.output for node in covers[:-1]]
    if needed_elsewhere(inner, covers):
        return Refuse("the scores or the weights are needed elsewhere")
    regrouped = any(node.op == "Reshape" for node in covers)
    if last.input(1) in inner or (regrouped and last.input(0).shape != first.output.shape):
        return Refuse("the weights are not shaped like the scores")
    masks = _read_masks(before)
    if isinstance(masks, Refuse):
        return masks
    (query, query_scale, query_nodes), (key, key_scale, key_nodes) = map(_unscaled, first.reads)
    operator = TiledAttention(
        query=query,
        transposed_key=key,
        value=last.input(1),
        selection=masks.selection,
        biases=masks.biases,
        scores=masks.shape or first.output.shape,
        scale=masks.scale * query_scale * key_scale,
        regrouped=regrouped,
        nan_weighs_nothing=any(node.op == "IsNaN" for node in after),
        group=1 if regrouped else _shared_heads(scores, key, last.input(1)),
    )
    return Fuse(operator, [*query_nodes, *key_nodes, *covers])


def _path_from_product(scores: Value, room: int = _MOST_NODES) -> list[Node] | None:
    """Return a MatMul and the nodes that lead from it to `scores`."""
    node = producer(scores, "MatMul", "Mul", "Div", "Add", "Where", "Reshape")
    if node is None or room < 0:
        return None
    if node.op == "MatMul":
        return [node]
    for value in node.reads[:1] if node.op in ("Div", "Reshape") else node.reads:
        regrouped = node.op == "Reshape" and value.shape[-2:] == scores.shape[-2:]
        if value.dtype is scores.dtype and (_may_equal(value.shape, scores.shape) or regrouped):
            path = _path_from_product(value, room - 1)
            if path:
                return [*path, node]
    return None


def _may_equal(shape: Shape, result: Shape) -> bool:
    """A mask often names its sizes apart from the scores, which only run time shows to be equal."""
    pairs = zip(shape, result, strict=False)
    return len(shape) == len(result) and all(a == b or isinstance(b, Broadcast) for a, b in pairs)


def _path_to_product(weights: Value) -> list[Node] | None:
    """Return the nodes that lead from a Softmax to the MatMul that it weighs the values with."""
    path: list[Node] = []
    for where in data_readers(weights):
        test = producer(where.inputs[0], "IsNaN") if is_op(where, "Where") else None
        zero = test and test.inputs[0] is weights and scalar_constant(where.inputs[1]) == 0
        if test and zero and where.inputs[2] is weights and where.output.shape == weights.shape:
            path, weights = [test, where], where.output
            break
    while view := only_reader(weights, "Reshape"):
        if view.output.shape[-1:] != weights.shape[-1:]:
            break
        path, weights = [*path, view], view.output
    products = [n for n in data_readers(weights) if is_op(n, "MatMul") and n.inputs[0] is weights]
    return [*path, products[0]] if products else None


def _read_masks(path: list[Node]) -> _Masks | Refuse:
    masks, sealed = _Masks(), False
    for source, node in pairwise(path):
        scores = source.output
        others = [value for value in node.reads if value is not scores]
        if len(others) != len(node.reads) - 1:
            return Refuse("the scores are combined with themselves")
        if node.op in ("Mul", "Div"):
            factor = _factor(node, others[0])
            if factor is None or masks.shape is not None:
                return Refuse("the scores are scaled by a tensor, or after a mask")
            masks.scale *= factor
        elif node.op == "Reshape":
            sealed = masks.shape is not None
        else:
            if sealed:
                return Refuse("the scores are reshaped between their masks")
            masks.shape = node.output.shape
            if node.op == "Add":
                masks.biases.append(others[0])
            elif masks.selection or (fill := scalar_constant(others[1])) is None:
                return Refuse("the scores are selected twice, or replaced by a tensor")
            else:
                inverted = node.inputs[2] is scores
                masks.selection = Selection(others[0], fill, inverted, len(masks.biases))
    keep = masks.selection and masks.selection.keep
    if any(node.output in (keep, *masks.biases) for node in path):
        return Refuse("the scores are combined with themselves")
    return masks


def _factor(node: Node, constant: Value) -> float | None:
    """Return what a Mul or a Div by a constant multiplies by, if that is an ordinary number."""
    number = scalar_constant(constant)
    if number is None or not math.isfinite(number) or not 1e-12 < abs(number) < 1e12:
        return None
    return number if node.op == "Mul" else 1 / number if constant is node.inputs[1] else None


def _unscaled(value: Value) -> tuple[Value, float, list[Node]]:
    """Take a constant factor off a query or a key."""
    node = producer(value, "Mul", "Div") if has_one_reader(value) else None
    for inner, constant in (node.reads, node.reads[::-1]) if node else ():
        if node and inner.shape == value.shape and (factor := _factor(node, constant)):
            return inner, factor, [node]
    return value, 1.0, []


def _shared_heads(scores: Value, key: Value, value: Value) -> int:
    """Count the consecutive heads that have the same keys and the same values."""
    heads = scores.shape[-3] if scores.rank > 3 else None
    if not isinstance(heads, int) or any(x.shape[-3:-2] != (heads,) for x in (key, value)):
        return 1
    return math.gcd(heads, _repeats(key), _repeats(value))


def _repeats(matrices: Value) -> int:
    """Return how many times in a row each matrix appears, if that comes from spreading one."""
    while node := producer(matrices, "Reshape", "Transpose", "Expand", "Tile"):
        source = node.input(0)
        if node.op in ("Expand", "Tile"):
            count = matrices.shape[-3] if source.shape[-3:-2] == (1,) else 1
            return count if isinstance(count, int) else 1
        if node.op == "Reshape":
            keeps_matrices = source.shape[-2:] == matrices.shape[-2:]
        else:
            order = node.attributes.get("perm", range(source.rank)[::-1])
            keeps_matrices = list(order[:-2]) == list(range(source.rank - 2))
        if not keeps_matrices:
            break
        matrices = source
    return 1
