"""Pooling, as loops. They follow their input's layout, so after a convolution they run along
the channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import INT64
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.windows import Axis, Ints, Window, positions, read, unless_padding


@dataclass(frozen=True)
class Pooling:
    """The attributes that all pools have had in every opset."""

    kernel_shape: Ints
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    pads: Ints = ()
    strides: Ints = ()

    def over(
        self, x: Tensor, dilations: Ints = (), whole_windows: int = 0
    ) -> tuple[Window, list[Axis]]:
        """`whole_windows` is not ONNX's: TensorFlow never pools a window that overhangs."""
        taps, sizes, ceil_mode = self.kernel_shape, x.shape[2:], bool(self.ceil_mode)
        window = Window.over(x, taps, self.strides, dilations, self.pads, self.auto_pad)
        return window, window.slide(sizes) if whole_windows else window.pool(sizes, ceil_mode)


@lowering("MaxPool")
def max_pool(
    x: Tensor,
    *,
    pool: Pooling,
    dilations: Ints = (),
    storage_order: int = 0,
    whole_windows: int = 0,
    output_count: int = 1,
) -> list[Tensor]:
    window, axes = pool.over(x, dilations, whole_windows)
    # Reading the nearest pixel cannot change a maximum, if that pixel is in the window anyway.
    largest = _pool("maximum", x, axes, masked=not _holds_its_edges(window))
    return [largest] if output_count < 2 else [largest, _find(largest, x, axes, storage_order)]


@lowering("AveragePool", since=19)
def average_pool(
    x: Tensor,
    *,
    pool: Pooling,
    count_include_pad: int = 0,
    dilations: Ints = (),
    whole_windows: int = 0,
) -> Tensor:
    window, axes = pool.over(x, dilations, whole_windows)
    sums = _pool("add", x, axes)

    def counted(number: int, output: Dim) -> Dim:
        # What a window overhangs is not counted, as in ONNX Runtime; ONNX's reference
        # counts it as padding.
        axis = axes[number]
        if axis.stays_inside:
            return axis.taps
        before, after = window.padding(number, axis.inputs) if count_include_pad else (0, 0)
        start = axis.input(output, 0)
        first = dims.maximum(dims.ceil_div(-before - start, axis.dilation), 0)
        end = dims.minimum(dims.ceil_div(axis.inputs + after - start, axis.dilation), axis.taps)
        return dims.maximum(end - first, 1)

    def mean(*index: Dim) -> Scalar:
        count = dims.product(counted(number, output) for number, output in enumerate(index[2:]))
        return sums[index] / ir.scalar(count, x.dtype)

    return ir.Map(sums.shape, mean)


@lowering("AveragePool")
def undilated_average_pool(x: Tensor, *, pool: Pooling, count_include_pad: int = 0) -> Tensor:
    if count_include_pad and not pool.ceil_mode:  # Here ONNX Runtime counts an overhang too.
        return _pool("add", x, pool.over(x)[1]) / math.prod(pool.kernel_shape)
    return average_pool(x, pool=pool, count_include_pad=count_include_pad)


@lowering("LpPool")
def lp_pool(x: Tensor, *, pool: Pooling, dilations: Ints = (), p: float = 2) -> Tensor:
    _, axes = pool.over(x, dilations)
    return _root(_pool("add", _power(x, p), axes), p)


@lowering("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return ir.reduce_mean(x, range(2, x.rank), keepdims=True)


@lowering("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return ir.reduce_max(x, range(2, x.rank), keepdims=True)


@lowering("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return _root(ir.reduce_sum(_power(x, p), range(2, x.rank), keepdims=True), p)


def _power(x: Tensor, p: float) -> Tensor:
    if p <= 0:
        raise ir.Invalid(f"its p is {p}, which is not positive")
    size = ir.apply("absolute", x)
    return size if p == 1 else x * x if p == 2 else ir.apply("power", size, float(p))


def _root(x: Tensor, p: float) -> Tensor:
    return x if p == 1 else ir.sqrt(x) if p == 2 else ir.apply("power", x, 1 / p)


def _pool(op: str, x: Tensor, axes: Sequence[Axis], masked: bool = True) -> Tensor:
    def element(index: Index, taps: Index) -> Scalar:
        place = positions(axes, index[2:], taps)
        value = read(x, index[:2], axes, place)
        return unless_padding(value, axes, place, ir.identity(op, x.dtype)) if masked else value

    shape = (*x.shape[:2], *(axis.outputs for axis in axes))
    return ir.reduction(op, shape, [axis.taps for axis in axes], element)


def _holds_its_edges(window: Window) -> bool:
    """Tell whether every window that passes an end of an axis has a tap on that end."""
    margins = zip(window.pads, window.taps * 2, strict=True)
    return set(window.dilations) == {1} and all(dims.proves(n - 1 - pad) for pad, n in margins)


def _find(largest: Tensor, x: Tensor, axes: Sequence[Axis], storage_order: int) -> Tensor:
    """Return the flat index in `x` of the first pixel of each window that equals its maximum."""
    sizes = x.shape[2:]
    pixels = dims.product(sizes)

    def candidate(index: Index, taps: Index) -> Scalar:
        place = positions(axes, index[2:], taps)
        value, nowhere = read(x, index[:2], axes, place), ir.scalar(pixels - 1, INT64)
        matches = ir.equal(value, largest[index]) | ir.is_nan(value)
        found = ir.where(matches, ir.scalar(ir.flat_index(place, sizes), INT64), nowhere)
        return unless_padding(found, axes, place, nowhere)

    first = ir.reduction("minimum", largest.shape, [axis.taps for axis in axes], candidate)

    def flat(*index: Dim) -> Scalar:
        pixel = ir.lookup(first[index], pixels)
        if storage_order:
            pixel = ir.flat_index(ir.split_index(pixel, sizes)[::-1], sizes[::-1])
        return ir.scalar(ir.flat_index(index[:2], x.shape[:2]) * pixels + pixel, INT64)

    return ir.Map(largest.shape, flat)
