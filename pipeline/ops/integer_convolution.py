"""Convolutions of quantized operands. Their sums are exact."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from graphkiln.pipeline.ops.convolution import Convolution, Filters, Geometry, checked_filters
from graphkiln.pipeline.ops.epilogues import NO_EPILOGUE, Codes, Epilogue
from graphkiln.pipeline.ops.matmul import EXACT_TERMS
from graphkiln.pipeline.ops.operands import as_weight, with_shape
from graphkiln.pipeline.ops.quantization import centred, spread, to_codes
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.windows import Axis

T = TypeVar("T")


@dataclass(frozen=True)
class Rounding(Generic[T]):
    """A QuantizeLinear, with any clamp before it."""

    scales: T  # One, or one for each channel.
    codes: Codes = field(repr=False)


@dataclass(frozen=True)
class Requantization(Generic[T]):
    """The conversions around an integer convolution's residual and epilogue.

    An `early` rounding is undone at once, and `early_bias` added, before the residual. It needs a
    `last` rounding, a residual of bytes if any, and no epilogue.
    """

    early: Rounding[T] | None = None
    early_bias: T | None = None
    residual_scales: T | None = None  # With them, the residual is bytes.
    residual_zero_point: int = field(default=0, repr=False)
    last: Rounding[T] | None = None
    table: Sequence[int] = field(default=(), repr=False)  # Replaces each code, from the least up.
    table_type: DType | None = None


@dataclass(frozen=True)
class IntegerConvolution(ir.Problem):
    """Like `Convolution`, for an image of bytes and constant filters of integers.

    The result is the int32 sums, which start from `offsets`. If the filters have scales it is
    float32, or bytes if it is rounded.
    """

    x: Tensor
    zero_point: Tensor  # Of no axes, and of the image's type.
    filters: Filters
    axes: Sequence[Axis]
    scale: Tensor | None = None
    offsets: Tensor | None = None
    residual: Tensor | None = None
    epilogue: Epilogue = NO_EPILOGUE
    requantization: Requantization[Tensor] = field(default_factory=Requantization)

    @property
    def plain(self) -> Convolution:
        """What it has in common with a convolution of floats."""
        return Convolution(self.x, self.filters, self.axes)

    def results(self) -> list[ir.TensorType]:
        q, dtype = self.requantization, FLOAT32 if self.filters.scales else INT32
        if q.last:
            dtype = q.table_type or (INT8 if q.last.codes.signed else UINT8)
        return [(dtype, self.plain.shape)]


def has_kernel(w: Tensor, *parameters: Tensor | None) -> bool:
    """Tell whether these filters can be those of an `IntegerConvolution`."""
    return w.rank <= 5 and w.size != 0 and all(ir.is_weight(x) for x in (w, *parameters) if x)


def integer_weights(w: Tensor, zero_points: Tensor | None, axis: int = 0) -> Tensor:
    """Subtract constant weights' zero points. They stay bytes if they surely can."""
    zeros = ir.known(zero_points) if zero_points else None
    if zero_points is None or (zeros is not None and not zeros.any()):
        return w
    levels = centred(w, spread(zero_points, w.shape, axis))
    is_middle = w.dtype is UINT8 and zeros is not None and (zeros == 128).all()
    return levels.cast(INT8 if is_middle else INT16)


def scalar_zero_point(x: Tensor, zero_point: Tensor | None) -> Tensor:
    if zero_point is None:
        return ir.constant(0, x.dtype)
    return as_weight(ir.reshape(zero_point, []), zero_point)


def _bare_problem(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None,
    w_zero_point: Tensor | None,
    geometry: Geometry,
) -> IntegerConvolution:
    axes = geometry.window(x, w).slide(x.shape[2:])
    filters = checked_filters(x, integer_weights(w, w_zero_point), None, geometry.group)
    return IntegerConvolution(x, scalar_zero_point(x, x_zero_point), filters, axes)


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
    if has_kernel(w, w_zero_point):
        return ir.solve(_bare_problem(x, w, x_zero_point, w_zero_point, geometry))
    # Grouped filters are small, and never go through Winograd's inexact transforms.
    exact = group > 1 and dims.proves(EXACT_TERMS - dims.product(w.shape[1:]))
    dtype = FLOAT32 if exact else INT32
    filters = centred(w, w_zero_point and spread(w_zero_point, w.shape, 0)).cast(dtype)
    images = centred(x, x_zero_point and ir.reshape(x_zero_point, [])).cast(dtype)
    checked = checked_filters(images, filters, None, group)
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
    x_scale, y_scale = (as_weight(ir.reshape(s, []), s) for s in (x_scale, y_scale))
    w_scales = as_weight(spread(w_scale, filters, 0), w_scale)
    bias = bias and with_shape(bias, filters, "bias")
    zero = ir.known(ir.reshape(y_zero_point, []))
    if zero is not None and has_kernel(w, w_zero_point):
        bare = _bare_problem(x, w, x_zero_point, w_zero_point, geometry)
        last = Rounding(y_scale, Codes.of(y_zero_point.dtype is INT8, int(zero)))
        scaled = replace(bare, filters=replace(bare.filters, scales=w_scales), scale=x_scale)
        y = ir.solve(replace(scaled, offsets=bias, requantization=Requantization(last=last)))
        return ir.move_axis(y, 1, -1) if channels_last else y
    sums = convolve_integers(x, w, x_zero_point, w_zero_point, geometry=geometry)
    sums = ir.move_axis(sums, 1, -1)
    levels = (sums + bias if bias else sums).cast(FLOAT32) * (x_scale * w_scales / y_scale)
    y = to_codes(levels, ir.reshape(y_zero_point, []), y_zero_point.dtype)
    return y if channels_last else ir.move_axis(y, -1, 1)
