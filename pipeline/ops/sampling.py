"""Operators that read an image between its pixels, or scatter windows back into one."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Invalid, Scalar, Tensor, Unsupported
from graphkiln.pipeline.codegen.ir.calls import Copy
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import BOOL, FLOAT64
from graphkiln.pipeline.ops.matmul import matmul
from graphkiln.pipeline.ops.operands import with_shape
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.windows import Axis, Ints, Window, positions

_MODES = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_MAX_TAPS = 64  # Cubic, in three dimensions.
_MANY_CHANNELS = 8  # They fill vectors, once each pixel's channels lie together.
_FAR = 2.0**30


@dataclass(frozen=True)
class _Tap:
    """One of the pixels, along one axis, that each sample draws on."""

    place: Tensor
    weight: Tensor


def _taps(place: Tensor, count: int) -> list[_Tap]:
    if count == 1:
        return [_Tap(ir.round_even(place), ir.full(place.shape, 1, place.dtype))]
    below = ir.floor(place)
    t = place - below
    if count == 2:
        return [_Tap(below, 1 - t), _Tap(below + 1, t)]
    # Keys's cubic, with a = -0.75.
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]
    weights = [-0.75 * t * (1 - t) * (1 - t), *near, -0.75 * t * t * (1 - t)]
    return [_Tap(below + n, weight) for n, weight in enumerate(weights, -1)]


def _sample(x: Tensor, taps: Sequence[Sequence[_Tap]], zeros_outside: bool) -> Tensor:
    """Interpolate `[batch, channel, ...]` at taps of `[batch, ...]`, with the channels last."""
    sizes, shape = x.shape[2:], taps[0][0].place.shape
    ir.require(dims.product(sizes) - 1, "its images are empty")

    by_pixel = dims.typical(x.shape[1]) >= _MANY_CHANNELS
    x = Copy(ir.move_axis(x, 1, -1)) if by_pixel else ir.move_axis(x, 1, -1)

    def term(corner: Sequence[_Tap], index: Index, channel: Dim) -> Scalar:
        places = [
            ir.where(t.place[index] > -1, ir.minimum(t.place[index], _FAR), -1) for t in corner
        ]
        found = [ir.lookup(place, size) for place, size in zip(places, sizes, strict=True)]
        pixel = x[(index[0], *found, channel)]
        if zeros_outside:
            inside = (
                (place >= 0) & (place < size) for place, size in zip(places, sizes, strict=True)
            )
            pixel = ir.where(reduce(Scalar.__and__, inside), pixel, 0)
        return pixel * reduce(Scalar.__mul__, (tap.weight[index] for tap in corner))

    def element(*index: Dim) -> Scalar:
        terms = (term(corner, index[:-1], index[-1]) for corner in itertools.product(*taps))
        return reduce(Scalar.__add__, terms)

    samples = ir.Map((*shape, x.shape[-1]), element)
    return Copy(samples) if by_pixel else samples


@lowering("GridSample")
@lowering("GridSample", domain="com.microsoft")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if mode not in _MODES or padding_mode not in ("zeros", "border", "reflection"):
        raise Invalid(f"there is no mode {mode!r} with the padding {padding_mode!r}")
    if x.rank < 3 or grid.rank != x.rank:
        raise Invalid("its image and its grid must have one rank, of 3 or more")
    if _MODES[mode] ** (x.rank - 2) > _MAX_TAPS:
        raise Unsupported(f"each of its samples draws on over {_MAX_TAPS} pixels")
    ir.require_equal(x.shape[0], grid.shape[0], "its inputs' batch sizes")
    ir.require_equal(grid.shape[-1], x.rank - 2, "the numbers of coordinates and of spatial axes")
    real = x.dtype if x.dtype.is_float else FLOAT64
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = ir.reshape(ir.narrow(grid, -1, x.rank - 3 - axis, 1), grid.shape[:-1]).cast(real) + 1
        place = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        along = _taps(place, _MODES[mode])
        if padding_mode == "reflection":
            along = [_Tap(_reflected(t.place, size, bool(align_corners)), t.weight) for t in along]
        taps.append(along)
    return ir.move_axis(_sample(x.cast(real), taps, padding_mode == "zeros").cast(x.dtype), -1, 1)


def _reflected(pixel: Tensor, size: Dim, about_centres: bool) -> Tensor:
    period = dims.maximum(2 * size - 2, 1) if about_centres else 2 * size
    phase = pixel - ir.floor(pixel / period) * period
    return ir.minimum(phase, -phase + period - (not about_centres))


@lowering("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    (batch, channels, *sizes), (filters, _, *window) = x.shape, w.shape
    axes = Window.over(x, window, strides, dilations, pads, "NOTSET").slide(sizes)
    w = with_shape(w, (filters, channels // group, *(kernel_shape or window)), "weights")
    counts, sets, area = [a.outputs for a in axes], batch * offset_group, dims.product(window)
    offsets = with_shape(offsets, (batch, offset_group * area * len(axes), *counts), "offsets")
    shifts = ir.reshape(offsets, [sets, *window, len(axes), *counts])
    taps = [_taps(_shifted(axes, shifts, number), 2) for number in range(len(axes))]
    images = ir.reshape(x, [sets, channels // offset_group, *sizes])
    samples = ir.move_axis(_sample(images, taps, zeros_outside=True), -1, 1)
    if mask:
        mask = with_shape(mask, (batch, offset_group * area, *counts), "mask")
        samples *= ir.reshape(mask, [sets, 1, *window, *counts])
    depth = w.shape[1] * area
    y = matmul(
        ir.reshape(w, [group, filters // group, depth]),
        ir.reshape(samples, [batch, group, depth, dims.product(counts)]),
    )
    y = ir.reshape(y, [batch, filters, *counts])
    return y + ir.reshape(bias, [filters, *[1] * len(axes)]) if bias else y


def _shifted(axes: Sequence[Axis], shifts: Tensor, number: int) -> Tensor:
    """Return, along one axis, where each tap of each window reads."""
    rank = len(axes)

    def element(image: Dim, *index: Dim) -> Scalar:
        taps, outputs = index[:rank], index[rank:]
        return shifts[(image, *taps, number, *outputs)] + positions(axes, outputs, taps)[number]

    return ir.Map(ir.replaced(shifts.shape, rank + 1), element)


@lowering("Col2Im")
def col_to_im(
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    sizes, taps = _positive_sizes(image_shape), _positive_sizes(block_shape)
    leading = (columns.shape[0], columns.shape[1] // dims.product(taps))
    image = ir.full((*leading, *sizes), 0, columns.dtype)
    window = Window.over(image, taps, strides, dilations, pads, "NOTSET")
    axes = window.slide(sizes)
    counts = [axis.outputs for axis in axes]
    wanted = (leading[0], leading[1] * dims.product(taps), dims.product(counts))
    columns = with_shape(columns, wanted, "columns")
    spans = [size + dims.total(window.padding(axis, size)) for axis, size in enumerate(sizes)]
    padded = ir.Assembly(columns.dtype, (*leading, *spans))
    padded.place(ir.full(padded.shape, 0, columns.dtype))

    def store(item: Dim, channel: Dim, *index: Dim) -> tuple[Index, Scalar]:
        tap, output = index[: len(axes)], index[len(axes) :]
        place = (a.input(o, t) + a.before for a, o, t in zip(axes, output, tap, strict=True))
        row = ir.flat_index((channel, *tap), (leading[1], *taps))
        return (item, channel, *place), columns[item, row, ir.flat_index(output, counts)]

    padded.write(
        (*leading, *taps, *counts), store, combine="or" if columns.dtype is BOOL else "add"
    )
    corner = (0, 0, *(axis.before for axis in axes))
    return ir.Map(image.shape, lambda *i: padded[[a + b for a, b in zip(i, corner, strict=True)]])


def _positive_sizes(sizes: Tensor) -> list[Dim]:
    ir.require_all(
        (sizes > 0) & (sizes <= dims.MAX_SIZE), f"a size is not from 1 to {dims.MAX_SIZE}"
    )
    return ir.read_ints(sizes, 1, dims.MAX_SIZE)


@lowering("MaxUnpool", widen=False)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.over(x, kernel_shape, strides, (), pads, "NOTSET")
    spans = [
        (size - 1) * window.strides[axis]
        + window.reach(axis)
        - dims.total(window.padding(axis, size))
        for axis, size in enumerate(x.shape[2:])
    ]
    asked = ir.read_ints(output_shape) if output_shape else [*x.shape[:2], *spans]
    shape = [ir.as_size(size, "a size") for size in asked]
    ir.require_equal(len(shape), x.rank, "the ranks of its input and its output")
    indices = with_shape(indices, x.shape, "indices")
    size = dims.product(shape)
    ir.require_all((indices >= 0) & (indices < size), "an index is outside its output")
    flat = ir.Assembly(x.dtype, [size])
    flat.place(ir.full([size], 0, x.dtype))
    flat.write(x.shape, lambda *i: ([ir.lookup(indices[i], size)], x[i]), ordered=True)
    return ir.reshape(flat, shape)
