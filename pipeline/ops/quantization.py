"""Conversions between real numbers and their quantized codes."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Shape
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT32, UINT8, DType
from graphkiln.pipeline.ops.casts import cast, dtype_of
from graphkiln.pipeline.ops.registry import lowering


@lowering("QuantizeLinear", widen=False)
@lowering("QuantizeLinear", domain="com.microsoft", widen=False)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else zero_point.dtype if zero_point else UINT8
    if zero_point and zero_point.dtype is not dtype:
        raise Invalid(f"its zero point is {zero_point.dtype}, but its output_dtype is {dtype}")
    # Like ONNX Runtime, divide in float32 unless the node asks for something else.
    working = dtype_of(precision) if precision else FLOAT32
    x, scale = (t.cast(working).cast(working.wide) for t in (x, scale))
    ratio = (x / spread(scale, x.shape, axis, block_size)).cast(working).cast(working.wide)
    zero = zero_point and spread(zero_point, x.shape, axis, block_size)
    if dtype.is_integer:
        return to_codes(ratio, zero, dtype)
    return cast(ratio + zero.cast(ratio.dtype) if zero else ratio, to=dtype.code, saturate=saturate)


@lowering("DequantizeLinear", widen=False)
@lowering("DequantizeLinear", domain="com.microsoft", widen=False)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    zero = zero_point and spread(zero_point, x.shape, axis, block_size)
    y = centred(x, zero).cast(FLOAT32) * spread(scale, x.shape, axis, block_size).cast(FLOAT32)
    return y.cast(dtype_of(output_dtype) if output_dtype else scale.dtype)


@lowering("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    least, most = ir.minimum(ir.reduce_min(x), 0), ir.maximum(ir.reduce_max(x), 0)
    scale = ir.where(ir.equal(least, most), 1, (most - least) / 255)
    zero_point = to_codes(-least / scale, None, UINT8)
    return [to_codes(x / scale, zero_point, UINT8), scale, zero_point]


def to_codes(levels: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor:
    """Round a number of quantization levels, and saturate it. NaN becomes the least code."""
    least, most = dtype.limits
    codes = ir.round_even(levels)
    codes = codes + zero_point.cast(codes.dtype) if zero_point else codes
    codes = ir.where(codes > least, codes, least)
    return ir.where(codes < most, codes, most).cast(dtype)


def centred(codes: Tensor, zero_point: Tensor | None) -> Tensor:
    """Return codes less their zero point, as int32 or float32."""
    wide = FLOAT32 if codes.dtype.is_float else INT32
    return codes.cast(wide) - zero_point.cast(wide) if zero_point else codes.cast(wide)


def spread(parameter: Tensor, shape: Shape, axis: int, block_size: int = 0) -> Tensor:
    """Give each element its scale or zero point: its tensor's, its slice's or its block's."""
    if parameter.size == 1:
        return ir.reshape(parameter, [])
    axis = ir.normal_axis(axis, len(shape))
    if block_size < 0 or parameter.rank != (len(shape) if block_size else 1):
        raise Invalid(f"a scale of shape {list(parameter.shape)} does not fit its block size")
    if not block_size:
        along = ir.broadcast_to(parameter, [shape[axis]])
        return ir.Map(shape, lambda *i: along[i[axis]])
    blocks = ir.replaced(shape, axis, dims.ceil_div(shape[axis], block_size))
    for size, wanted in zip(parameter.shape, blocks, strict=True):
        ir.require_equal(size, wanted, "the numbers of its scales and of its blocks")
    return ir.Map(shape, lambda *i: parameter[ir.replaced(i, axis, i[axis] // block_size)])
