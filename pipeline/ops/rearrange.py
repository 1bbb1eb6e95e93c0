"""Operators that pad, repeat, mask or reorder a tensor's elements."""

from collections.abc import Sequence

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import INT64
from graphkiln.pipeline.ops.registry import lowering, require_choice


@lowering("Pad", since=2, widen=False)
def pad_by_attributes(
    x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return _pad(x, range(x.rank), pads, mode, ir.scalar(value, x.dtype))


@lowering("Pad", since=11, widen=False)
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    listed = ir.constant_ints(axes, "axes") if axes else range(x.rank)
    fill = ir.reshape(value, [])[()] if value and value.size != 0 else ir.scalar(0, x.dtype)
    return _pad(x, listed, ir.read_ints(pads), mode, fill)


def _pad(x: Tensor, axes: Sequence[int], pads: Sequence[Dim], mode: str, fill: Scalar) -> Tensor:
    if len(pads) != 2 * len(axes):
        raise Invalid(f"it has {len(pads)} pads for {len(axes)} axes")
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for n, axis in enumerate(ir.distinct_axes(axes, x.rank)):
        head, tail, size = pads[n], pads[n + len(axes)], x.shape[axis]
        for amount in head, tail:  # So that the sums below cannot overflow.
            ir.require(dims.MAX_SIZE - dims.maximum(amount, -amount), "a pad is too large")
        total = ir.as_size(head + size + tail, "a padded size")
        # A negative amount crops, and may crop away padding from the other end as well.
        start = dims.clamp(-head, 0, size)
        kept = dims.maximum(size + dims.minimum(head, 0) + dims.minimum(tail, 0), 0)
        x = ir.narrow(x, axis, start, kept)
        before[axis] = dims.clamp(head, 0, total) if dims.low(tail) < 0 else dims.maximum(head, 0)
        after[axis] = total - kept - before[axis]
    if mode == "constant":
        return ir.pad(x, before, after, fill)
    border = x
    for axis in range(x.rank):
        if before[axis] != 0 or after[axis] != 0:
            border = _extended(border, axis, before[axis], after[axis], mode)
    return ir.pad(x, before, after, border)


def _extended(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    size, most = x.shape[axis], dims.maximum(before, after)
    ir.require(dims.maximum(size - 1, -most), f"an empty axis cannot be padded in {mode} mode")
    require_choice("mode", mode, ("edge", "wrap", "reflect"))

    def source(i: Dim) -> Dim:
        if mode == "edge":
            return dims.clamp(i, 0, size - 1)
        if mode == "wrap":
            return i % size if size != 0 else 0
        period = dims.maximum(2 * size - 2, 1)
        phase = dims.maximum(i, -i) if dims.proves(size - 1 - most) else i % period
        return dims.minimum(phase, period - phase)

    return ir.Map(
        ir.replaced(x.shape, axis, before + size + after),
        lambda *i: x[ir.replaced(i, axis, source(i[axis] - before))],
    )


@lowering("CenterCropPad", widen=False)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    listed = ir.distinct_axes(axes or range(x.rank), x.rank)
    wanted = ir.read_ints(ir.reshape(shape, [len(listed)]))
    gains = [size - x.shape[axis] for axis, size in zip(listed, wanted, strict=True)]
    heads = [dims.maximum(gain, 0) // 2 - dims.maximum(-gain, 0) // 2 for gain in gains]
    tails = [gain - head for gain, head in zip(gains, heads, strict=True)]
    return _pad(x, listed, [*heads, *tails], "constant", ir.scalar(0, x.dtype))


@lowering("Tile", since=6, widen=False)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = [ir.as_size(count, "a count") for count in ir.read_ints(repeats)]
    ir.require_equal(len(counts), x.rank, "the number of its counts and its rank")
    for count in counts:  # So that the products below cannot overflow.
        ir.require(dims.MAX_SIZE - count, "a count is too large")
    pairs = list(zip(counts, x.shape, strict=True))
    copies = ir.Map([n for pair in pairs for n in pair], lambda *i: x[i[1::2]])
    return ir.reshape(copies, [count * size for count, size in pairs])


@lowering("DepthToSpace", widen=False)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = _image_shape(x, blocksize, mode)
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        parts = ir.move_axis(ir.reshape(x, [batch, *block, depth, height, width]), 3, 1)
    else:
        parts = ir.reshape(x, [batch, depth, *block, height, width])
    spread = ir.transpose(parts, [0, 1, 4, 2, 5, 3])
    return ir.reshape(spread, [batch, depth, height * blocksize, width * blocksize])


@lowering("SpaceToDepth", widen=False)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = _image_shape(x, blocksize, mode)
    rows, columns = height // blocksize, width // blocksize
    parts = ir.reshape(x, [batch, channels, rows, blocksize, columns, blocksize])
    stacked = ir.transpose(parts, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return ir.reshape(stacked, [batch, channels * blocksize**2, rows, columns])


def _image_shape(x: Tensor, blocksize: int, mode: str) -> Sequence[Dim]:
    require_choice("mode", mode, ("DCR", "CRD"))
    ir.require(blocksize - 1, "its block size is not positive")
    ir.require_equal(x.rank, 4, "its input's rank and 4")
    return x.shape


@lowering("Trilu", widen=False)
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    ir.require(x.rank - 2, "its input is not a matrix")
    diagonal = ir.reshape(k, [])[()] if k else ir.scalar(0, INT64)

    def element(*i: Dim) -> Scalar:
        offset = ir.scalar(i[-1] - i[-2], INT64)
        return ir.where(offset >= diagonal if upper else offset <= diagonal, x[i], 0)

    return ir.Map(x.shape, element)


@lowering("ReverseSequence", widen=False)
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    batch, time = ir.distinct_axes([batch_axis, time_axis], x.rank)
    steps, counts = x.shape[time], ir.reshape(lengths, [x.shape[batch]])
    ir.require_all((counts >= 0) & (counts <= steps), f"a length is not from 0 to {steps}")

    def element(*i: Dim) -> Scalar:
        mirrored = counts[i[batch]] - (i[time] + 1)
        place = ir.lookup(ir.where(mirrored >= 0, mirrored, i[time]), steps)
        return x[ir.replaced(i, time, place)]

    return ir.Map(x.shape, element)
