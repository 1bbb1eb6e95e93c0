"""Convolutions of quantised operands. Their sums are exact."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT32
from graphkiln.pipeline.ops.convolution import convolve
from graphkiln.pipeline.ops.linear import Part, integer_linear
from graphkiln.pipeline.ops.operands import as_weight, with_shape
from graphkiln.pipeline.ops.quantisation import centred, spread, to_codes
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.windows import Axis, Ints, Window, positions, read, unless_padding

_EXACT_TERMS = 2**24 // 255**2  # float32 holds any sum of so many products of centred bytes.


@lowering("ConvInteger")
def convolve_integers(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    zero = ir.reshape(x_zero_point, []) if x_zero_point else ir.full([], 0, x.dtype)
    w = with_shape(w, (*w.shape[:2], *(kernel_shape or w.shape[2:])), "weights")
    constant = ir.is_weight(w) and (w_zero_point is None or ir.is_weight(w_zero_point))
    if constant and group == 1 and w.size != 0:
        axes = Window.over(x, w.shape[2:], strides, dilations, pads, auto_pad).slide(x.shape[2:])
        return _as_product(x, w, zero, w_zero_point, axes)
    # Grouped filters are small, and never go through Winograd's inexact transforms.
    exact = group > 1 and dims.proves(_EXACT_TERMS - dims.product(w.shape[1:]))
    dtype = FLOAT32 if exact else INT32
    filters = centred(w, w_zero_point and spread(w_zero_point, w.shape, 0)).cast(dtype)
    sums: Tensor = convolve(
        centred(x, zero).cast(dtype),
        as_weight(filters, w, w_zero_point),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        pads=pads,
        strides=strides,
    ).cast(INT32)
    return sums


def _as_product(
    x: Tensor, w: Tensor, zero: Tensor, w_zero_point: Tensor | None, axes: list[Axis]
) -> Tensor:
    """Lay each window's bytes out as a row, and multiply the rows by the packed filters."""
    filters, _, *taps = w.shape
    channels = ir.require_equal(x.shape[1], w.shape[1], "the channels of its input and its weights")
    pixels, depth = (x.shape[0], *(axis.outputs for axis in axes)), channels * dims.product(taps)

    def element(image: Dim, *index: Dim) -> Scalar:
        place = positions(axes, index[: len(axes)], index[len(axes) : -1])
        return unless_padding(read(x, (image, index[-1]), axes, place), axes, place, zero[()])

    rows = ir.reshape(ir.Map((*pixels, *taps, channels), element), (*pixels, depth))
    matrix = ir.transpose(ir.reshape(ir.move_axis(w, 1, -1), [filters, depth]), [1, 0])
    part = Part(matrix, zero_points=w_zero_point and spread(w_zero_point, (filters,), 0))
    return ir.move_axis(integer_linear(rows, [part], zero_point=zero), -1, 1)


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
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    sums = convolve_integers(
        ir.move_axis(x, -1, 1) if channels_last else x,
        w,
        x_zero_point,
        w_zero_point,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    sums = sums + spread(bias, sums.shape, 1) if bias else sums
    scales = spread(ir.reshape(x_scale, []) * w_scale / ir.reshape(y_scale, []), sums.shape, 1)
    y = to_codes(sums.cast(FLOAT32) * scales, ir.reshape(y_zero_point, []), y_zero_point.dtype)
    return ir.move_axis(y, 1, -1) if channels_last else y
