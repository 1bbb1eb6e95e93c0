"""Convolutions of quantized operands. Their sums are exact.

With constant filters and no groups, each window's bytes become a row of an integer product.
"""

from dataclasses import replace

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT8, INT32
from graphkiln.pipeline.ops.convolution import Convolution, Geometry, checked_filters
from graphkiln.pipeline.ops.epilogues import Codes
from graphkiln.pipeline.ops.matmul import EXACT_TERMS
from graphkiln.pipeline.ops.operands import as_weight, with_shape
from graphkiln.pipeline.ops.products import IntegerLinear, Part
from graphkiln.pipeline.ops.quantization import centred, spread, to_codes
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.windows import Window, positions, read, unless_padding


@lowering("ConvInteger")
def convolve_integers(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    geometry: Geometry,
) -> Tensor:
    window, group = geometry.window(x, w), geometry.group
    if is_product(group, w, w_zero_point):
        rows, part = as_product(x, x_zero_point, w, w_zero_point, window)
        return ir.move_axis(ir.solve(IntegerLinear(rows, [part], zero_point=x_zero_point)), -1, 1)
    # Grouped filters are small, and never go through Winograd's inexact transforms.
    exact = group > 1 and dims.proves(EXACT_TERMS - dims.product(w.shape[1:]))
    dtype = FLOAT32 if exact else INT32
    filters = centred(w, w_zero_point and spread(w_zero_point, w.shape, 0)).cast(dtype)
    images = centred(x, x_zero_point and ir.reshape(x_zero_point, [])).cast(dtype)
    checked = checked_filters(images, as_weight(filters, w, w_zero_point), None, group)
    return Convolution(images, checked, window.slide(x.shape[2:])).lower().cast(INT32)


@lowering("QLinearConv")
@lowering("QLinearConv", domain="com.microsoft")
def qlinear_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    geometry: Geometry,
    channels_last: int = 0,
) -> Tensor:
    x, filters = ir.move_axis(x, -1, 1) if channels_last else x, w.shape[:1]
    scales = ir.reshape(x_scale, []) * spread(w_scale, filters, 0) / ir.reshape(y_scale, [])
    scales = as_weight(scales, x_scale, w_scale, y_scale) if scales.rank else scales
    bias = bias and with_shape(bias, filters, "bias")
    window = geometry.window(x, w)
    parameters = w_zero_point, x_scale, w_scale, y_scale
    zero = ir.known(ir.reshape(y_zero_point, []))
    if zero is not None and is_product(geometry.group, w, *parameters):
        rows, part = as_product(x, x_zero_point, w, w_zero_point, window)
        part, codes = replace(part, scales=scales), Codes.of(y_zero_point.dtype is INT8, int(zero))
        y = ir.solve(
            IntegerLinear(rows, [part], zero_point=x_zero_point, offsets=bias, codes=codes)
        )
    else:
        sums = convolve_integers(x, w, x_zero_point, w_zero_point, geometry=geometry)
        sums = ir.move_axis(sums, 1, -1)
        levels = (sums + bias if bias else sums).cast(FLOAT32) * scales
        y = to_codes(levels, ir.reshape(y_zero_point, []), y_zero_point.dtype)
    return y if channels_last else ir.move_axis(y, -1, 1)


def is_product(group: int, w: Tensor, *parameters: Tensor | None) -> bool:
    return group == 1 and w.size != 0 and all(ir.is_weight(x) for x in (w, *parameters) if x)


def as_product(
    x: Tensor, x_zero_point: Tensor | None, w: Tensor, w_zero_point: Tensor | None, window: Window
) -> tuple[Tensor, Part]:
    """Return the windows as `[image, *pixel, depth]`, and the filters as a matrix."""
    filters, axes = w.shape[0], window.slide(x.shape[2:])
    channels = ir.require_equal(x.shape[1], w.shape[1], "the channels of its input and its weights")
    pixels = (x.shape[0], *(axis.outputs for axis in axes))
    depth = channels * dims.product(window.taps)
    zero = ir.reshape(x_zero_point, [])[()] if x_zero_point else 0

    def element(image: Dim, *index: Dim) -> Scalar:
        place = positions(axes, index[: len(axes)], index[len(axes) : -1])
        return unless_padding(read(x, (image, index[-1]), axes, place), axes, place, zero)

    rows = ir.reshape(ir.Map((*pixels, *window.taps, channels), element), (*pixels, depth))
    matrix = ir.transpose(ir.reshape(ir.move_axis(w, 1, -1), [filters, depth]), [1, 0])
    return rows, Part(matrix, zero_points=w_zero_point and spread(w_zero_point, (filters,), 0))
