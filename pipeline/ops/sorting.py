"""Operators that put elements in order. All types are sorted as int64 keys."""

from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT32, INT64, UINT64
from graphkiln.pipeline.ops.operands import take
from graphkiln.pipeline.ops.registry import lowering


@dataclass(frozen=True)
class Sort(ir.Problem):
    """Gives the places of the `count` least items, in order."""

    keys: Tensor  # [..., items, width]
    count: Dim

    def results(self) -> list[ir.TensorType]:
        return [(INT64, (*self.keys.shape[:-2], self.count))]


@dataclass(frozen=True)
class Suppression(ir.Problem):
    """Gives rows of an image, a class and a box, and how many of the rows are filled."""

    corners: Tensor
    scores: Tensor  # [images, classes, boxes]
    overlap_threshold: Tensor
    score_threshold: Tensor | None
    most: Dim  # For each image and class.

    def results(self) -> list[ir.TensorType]:
        return [(INT64, (dims.product(self.scores.shape[:2]) * self.most, 3)), (INT64, ())]


def sort_keys(x: Tensor) -> Tensor:
    """Return int64 numbers that are ordered like the elements, with NaN above all others."""
    if x.dtype is UINT64:
        return ir.bitcast(x, INT64) ^ -(2**63)
    if not x.dtype.is_float:
        return x.cast(INT64)
    x = x.cast(x.dtype.wide)
    whole = INT32 if x.dtype is FLOAT32 else INT64
    magnitude = ir.bitcast(abs(x), whole)
    signed = ir.where(x < 0, -magnitude, magnitude)
    return ir.where(ir.is_nan(x), whole.limits[1], signed).cast(INT64)


@lowering("TopK", widen=False)
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> list[Tensor]:
    return top_k(x, ir.constant([k], INT64), axis=axis)


@lowering("TopK", since=10, widen=False)
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    rows = ir.move_axis(x, axis, -1)
    length = rows.shape[-1]
    (asked,) = ir.read_ints(ir.reshape(k, []))
    ir.require(dims.minimum(asked, length - asked), f"k is not between 0 and {length}")
    keys = ~sort_keys(rows) if largest else sort_keys(rows)
    order = ir.solve(Sort(ir.unsqueeze(keys, -1), dims.maximum(asked, 0)))
    values = take(rows, x.rank - 1, order, batch_axes=x.rank - 1)
    return [ir.move_axis(values, -1, axis), ir.move_axis(order, -1, axis)]


@lowering("Unique", widen=False)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    items = ir.reshape(x, [x.size]) if axis is None else ir.move_axis(x, axis, 0)
    length = items.shape[0]
    keys = ir.reshape(sort_keys(items), [length, dims.product(items.shape[1:])])
    order = ir.solve(Sort(keys, length))
    ranked = take(keys, 0, order)
    changes = ir.Map(
        keys.shape, lambda i, j: ~ir.equal(ranked[i, j], ranked[dims.maximum(i - 1, 0), j])
    )
    opens = (ir.reduce_max(changes, 1) | ir.equal(ir.arange(length), 0)).cast(INT64)
    (count,) = ir.read_ints(ir.reduce_sum(opens), 0, dims.high(length))
    groups = ir.scan("add", opens, 0) - 1
    firsts = _combined("minimum", order, groups, count)
    counts = _combined("add", ir.full([length], 1, INT64), groups, count)
    inverse = _combined("add", groups, order, length)
    if not sorted:
        arrival = ir.solve(Sort(ir.unsqueeze(firsts, 1), count))
        firsts, counts = take(firsts, 0, arrival), take(counts, 0, arrival)
        inverse = take(_combined("add", ir.arange(count), arrival, count), 0, inverse)
    return [ir.move_axis(take(items, 0, firsts), 0, axis or 0), firsts, inverse, counts]


def _combined(op: str, values: Tensor, places: Tensor, size: Dim) -> Tensor:
    """Return a vector in which each element combines the values that name its place."""
    result = ir.Assembly(values.dtype, [size])
    result.place(ir.full([size], ir.identity(op, values.dtype), values.dtype))
    result.write(values.shape, lambda i: ([ir.lookup(places[i], size)], values[i]), combine=op)
    return result


@lowering("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if boxes.rank != 3 or scores.rank != 3:
        raise Invalid("its boxes and its scores must have three axes each")
    images = ir.require_equal(boxes.shape[0], scores.shape[0], "its inputs' batch sizes")
    count = ir.require_equal(boxes.shape[1], scores.shape[2], "the numbers of boxes and of scores")
    ir.require_equal(boxes.shape[2], 4, "the number of a box's coordinates and 4")
    limit, overlap, least_score = (
        ir.reshape(x, []) if x and x.size != 0 else None for x in (limit, overlap, least_score)
    )
    overlap = overlap or ir.constant(0, FLOAT32)
    ir.require_all((overlap >= 0) & (overlap <= 1), "its iou_threshold is outside [0, 1]")
    most = dims.clamp(ir.read_ints(limit)[0], 0, count) if limit else 0
    scores = ir.reshape(scores, (images, scores.shape[1], count))
    corners = _corners(boxes, bool(center_point_box))
    selected, total = ir.solve_all(Suppression(corners, scores, overlap, least_score, most))
    room = selected.shape[0]
    return ir.narrow(selected, 0, 0, ir.read_ints(total, 0, dims.high(room))[0] if room != 0 else 0)


def _corners(boxes: Tensor, centred: bool) -> Tensor:
    """Return each box's two least coordinates, and then its two greatest."""

    def element(image: Dim, box: Dim, end: Dim, axis: Dim) -> Scalar:
        a, b = boxes[image, box, axis], boxes[image, box, axis + 2]
        low, high = (a - b / 2, a + b / 2) if centred else (ir.minimum(a, b), ir.maximum(a, b))
        return ir.where(ir.within(end, 1), low, high)

    return ir.Map((*boxes.shape[:2], 2, 2), element)
