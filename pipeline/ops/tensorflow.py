"""What TensorFlow's operators mean, where ONNX has none that means the same."""

import math
from collections.abc import Sequence
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor, Unsupported
from graphkiln.pipeline.codegen.ir.calls import Bind
from graphkiln.pipeline.codegen.ir.trace import current_trace
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.arithmetic import floor_divide, floor_modulo, require_divisor
from graphkiln.pipeline.ops.indexing import checked_index, checked_indices
from graphkiln.pipeline.ops.operands import slice_at, take
from graphkiln.pipeline.ops.registry import lowering

arithmetic = partial(lowering, domain=OWN_DOMAIN)
movement = partial(lowering, domain=OWN_DOMAIN, widen=False)

_ERFC_TAIL, _ERFC_TERMS = 2.0, 14  # From there on, so many terms are right to 2e-7.


@movement("Sizes")
def sizes_of(*sources: Tensor, sizes: Sequence[Dim]) -> Tensor:
    return ir.from_dims(sizes)


@movement("NotNegative")
def not_negative(x: Tensor, *, what: str) -> Tensor:
    """ONNX counts a negative index from the end, where TensorFlow refuses it."""
    if x.size == 1:
        ir.require(ir.read_ints(x)[0], f"{what} is negative")
    else:
        ir.require_all(x >= 0, f"{what} is negative")
    return x


@movement("Assert", "CheckNumerics", "EnsureShape")  # A failure is named after its operator.
def assertion(conditions: Tensor, *, reason: str) -> Tensor:
    """Return a flag that folds only if it is true: a failure belongs to the run that reaches it."""
    holds = ir.reduce_min(conditions) if conditions.size != 0 else ir.full([], True, BOOL)
    (passed,) = ir.read_ints(holds, 0, 1)
    if passed == 0:
        passed = current_trace().new_symbol(0, 1)
        Bind(holds.cast(INT64), {0: passed})
    ir.require(passed - 1, reason)
    return ir.full([], passed, BOOL)


@movement("After")
def after(x: Tensor, flag: Tensor) -> Tensor:
    """Pass a tensor on, but depend on a flag, so that the checks behind that stay in the graph."""
    ir.require_all(flag, "one of the model's checks has failed")
    # Integers may be known sizes, which would fold and take the flag with them.
    return x if x.dtype.is_float else ir.where(flag, x, ir.full([], 0, x.dtype))


@arithmetic("FloorDiv")
def floor_quotient(a: Tensor, b: Tensor) -> Tensor:
    require_divisor(b)
    return ir.floor(a / b) if a.dtype.is_float else floor_divide(a, b)


@arithmetic("FloorMod")
def floor_remainder(a: Tensor, b: Tensor) -> Tensor:
    require_divisor(b)
    return floor_modulo(a, b)


@arithmetic("Erfc")
def erfc(x: Tensor) -> Tensor:
    """In the tail 1 - erf(x) is all rounding, so a continued fraction takes over."""
    if x.dtype is FLOAT64:
        raise Unsupported("it is not computed to the precision of float64")
    fraction = far = ir.maximum(x, _ERFC_TAIL)
    for n in range(_ERFC_TERMS, 0, -1):
        fraction = far + n / 2 / fraction
    tail = ir.exp(-far * far) / (fraction * math.sqrt(math.pi))
    return ir.where(x > _ERFC_TAIL, tail, 1 - ir.erf(x))


def _first_extreme(op: str, x: Tensor, *, axis: int) -> Tensor:
    """NaN never wins, and of equal elements the first does."""
    ir.require(x.shape[axis] - 1, "its axis is empty")
    start = ir.identity(op, x.dtype)
    numbers = ir.where(ir.is_nan(x), ir.full([], start, x.dtype), x) if x.dtype.is_float else x
    wins = ir.equal(numbers, ir.reduce(op, numbers, axis, keepdims=True))
    places = ir.Map(x.shape, lambda *i: ir.scalar(i[axis], INT64))
    return ir.reduce_min(ir.where(wins, places, x.shape[axis]), axis)


arithmetic("FirstMax")(partial(_first_extreme, "maximum"))
arithmetic("FirstMin")(partial(_first_extreme, "minimum"))


@movement("PartSizes")
def part_sizes(x: Tensor, sizes: Tensor, *, axis: int) -> Tensor:
    """One size may be -1, for what the others leave."""
    given = ir.read_ints(sizes)
    rest = x.shape[axis] - dims.total(given)
    return ir.from_dims([size + dims.equals(size, -1) * rest for size in given])


@movement("SizedSlice")
def sized_slice(x: Tensor, begin: Tensor, sizes: Tensor) -> Tensor:
    spans = zip(x.shape, ir.read_ints(begin), ir.read_ints(sizes), strict=True)
    for axis, (whole, start, size) in enumerate(spans):
        count = dims.choose(dims.equals(size, -1), whole - start, size)
        for margin in (start, count, whole - start - count):
            ir.require(margin, f"its slice lies outside axis {axis}")
        x = ir.narrow(x, axis, dims.clamp(start, 0, whole), ir.as_size(count, "a size"))
    return x


@movement("StridedSlice")
def strided_slice(x: Tensor, *bounds: Tensor, masks: Sequence[int]) -> Tensor:
    """Index as Python does. Bit n of each mask says what the nth entry is."""
    entries = list(zip(*map(ir.read_ints, bounds), strict=True))
    flags = [[bool(mask >> n & 1) for mask in masks] for n in range(len(entries))]
    skipped = x.rank - sum(not (ellipsis or new) for _, _, ellipsis, new, _ in flags)
    if skipped < 0 or sum(ellipsis for _, _, ellipsis, _, _ in flags) > 1:
        raise Invalid("it has more indices than its input has axes")
    axis = 0
    for (start, stop, step), (no_start, no_stop, ellipsis, new, shrink) in zip(
        entries, flags, strict=True
    ):
        if ellipsis:
            axis += skipped
        elif new:
            x, axis = ir.unsqueeze(x, axis), axis + 1
        elif shrink:
            x = slice_at(x, axis, checked_index(start, x.shape[axis]))
        else:
            x = _range(x, axis, None if no_start else start, None if no_stop else stop, step)
            axis += 1
    return x


def _range(x: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: Dim) -> Tensor:
    ir.require(-dims.equals(step, 0), "a stride is 0")
    size, back = x.shape[axis], dims.holds(-1 - step)

    def position(index: Dim | None, at_end: Dim) -> Dim:
        if index is None:
            return size * at_end - back
        return dims.clamp(index + size * dims.holds(-1 - index), -back, size - back)

    first, last, sign = position(start, back), position(stop, 1 - back), 1 - 2 * back
    count = dims.ceil_div((last - first) * sign, dims.maximum(step * sign, 1))
    return ir.narrow(x, axis, first, dims.maximum(count, 0), step)


@movement("BatchGather")
def batch_gather(x: Tensor, indices: Tensor, *, axis: int, batch_dims: int) -> Tensor:
    if not 0 < batch_dims <= min(axis, indices.rank):
        raise Invalid(f"it cannot have {batch_dims} batch axes")
    for n in range(batch_dims):
        ir.require_equal(x.shape[n], indices.shape[n], "its inputs' batch sizes")
    return take(x, axis, checked_indices(indices, x.shape[axis]), batch_dims)


@movement("MirrorPad")
def mirror_pad(x: Tensor, amounts: Tensor, *, repeats_edge: int) -> Tensor:
    for axis, (before, after) in enumerate(_pairs(amounts, x.rank)):
        size, skip = x.shape[axis], 1 - repeats_edge
        if (before, after) != (0, 0):
            ir.require(size - skip - dims.maximum(before, after), "it mirrors more than there is")
            head = ir.narrow(x, axis, before - 1 + skip, before, -1)
            x = ir.concat([head, x, ir.narrow(x, axis, size - 1 - skip, after, -1)], axis)
    return x


@movement("SpaceToBatchND")
def space_to_batch(x: Tensor, margins: Tensor, *, block: Sequence[int]) -> Tensor:
    count, pairs = len(block), _pairs(margins, len(block))
    rest = x.shape[count + 1 :]
    before, after = ([0, *(pair[side] for pair in pairs), *[0] * len(rest)] for side in (0, 1))
    padded = ir.pad(x, before, after, 0)
    split = [n for size, b in zip(padded.shape[1:], block, strict=False) for n in (size // b, b)]
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2)]
    blocks = ir.reshape(padded, [x.shape[0], *split, *rest])
    moved = ir.transpose(blocks, [*order, *range(len(order), blocks.rank)])
    return ir.reshape(moved, [x.shape[0] * math.prod(block), *split[::2], *rest])


@movement("BatchToSpaceND")
def batch_to_space(x: Tensor, margins: Tensor, *, block: Sequence[int]) -> Tensor:
    count, batch = len(block), x.shape[0] // math.prod(block)
    blocks = ir.reshape(x, [*block, batch, *x.shape[1:]])
    order = [count, *(axis for n in range(count) for axis in (count + 1 + n, n))]
    moved = ir.transpose(blocks, [*order, *range(len(order), blocks.rank)])
    sizes = [size * b for size, b in zip(x.shape[1:], block, strict=False)]
    x = ir.reshape(moved, [batch, *sizes, *x.shape[count + 1 :]])
    for axis, (before, after) in enumerate(_pairs(margins, count), 1):
        x = ir.narrow(x, axis, before, ir.as_size(x.shape[axis] - before - after, "a cropped size"))
    return x


def _pairs(amounts: Tensor, count: int) -> list[tuple[Dim, Dim]]:
    if amounts.shape != (count, 2):
        raise Invalid(f"its margins are not {count} pairs")
    flat = [ir.as_size(amount, "a margin") for amount in ir.read_ints(amounts)]
    return list(zip(flat[::2], flat[1::2], strict=True))


@movement("ResizeNearest")
def resize_nearest(
    x: Tensor, size: Tensor, *, align_corners: int, half_pixel_centers: int
) -> Tensor:
    for axis, new in _resized_axes(x, size):
        x = _nearest(x, axis, new, align_corners, half_pixel_centers)
    return x


@arithmetic("ResizeBilinear")
def resize_bilinear(
    x: Tensor, size: Tensor, *, align_corners: int, half_pixel_centers: int
) -> Tensor:
    """Round as TensorFlow does, along lines first, since the result is often cast back to bytes."""
    for axis, new in reversed(_resized_axes(x, size)):
        x = _between(x, axis, new, align_corners, half_pixel_centers)
    return x


def _resized_axes(x: Tensor, size: Tensor) -> list[tuple[int, Dim]]:
    axes = list(zip((2, 3), ir.read_ints(size), strict=True))
    for axis, new in axes:
        ir.require(dims.minimum(new, x.shape[axis]) - 1, "an image is empty")
    return [(axis, ir.as_size(new, "a size")) for axis, new in axes]


def _sources(old: Dim, new: Dim, align_corners: int, half_pixel_centers: int) -> Tensor:
    """TensorFlow multiplies by a float32 scale where ONNX divides, and may find another pixel."""
    ends = align_corners * dims.holds(new - 2)
    scale = ir.scalar(old - ends, FLOAT32) / ir.scalar(new - ends, FLOAT32)
    return ir.Map([new], lambda i: (ir.scalar(i, FLOAT32) + half_pixel_centers / 2) * scale)


def _nearest(x: Tensor, axis: int, new: Dim, align_corners: int, half_pixel_centers: int) -> Tensor:
    old, shape = x.shape[axis], ir.replaced(x.shape, axis, new)
    factor = next((f for f in (1, 2, 4, 8, 16) if new == old * f and not align_corners), None)
    if factor:  # The scale is exact, and the result a view.
        return ir.Map(shape, lambda *i: x[ir.replaced(i, axis, i[axis] // factor)])
    sources = _sources(old, new, align_corners, half_pixel_centers)
    return take(x, axis, ir.floor(sources.cast(FLOAT64) + align_corners / 2).cast(INT64))


def _between(x: Tensor, axis: int, new: Dim, align_corners: int, half_pixel_centers: int) -> Tensor:
    """Go part of the way from one neighbour to the other, which leaves a flat region as it is."""
    if new == x.shape[axis]:
        return x
    sources = _sources(x.shape[axis], new, align_corners, half_pixel_centers)
    sources -= half_pixel_centers / 2
    below, above = (take(x, axis, end(sources).cast(INT64)) for end in (ir.floor, ir.ceil))
    parts = sources - ir.floor(sources)
    return ir.Map(below.shape, lambda *i: below[i] + (above[i] - below[i]) * parts[i[axis]])
