"""Conversions between element types. The kernels' narrow.h encodes the narrow types."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor, Unsupported
from graphkiln.pipeline.graph.dtypes import (
    BOOL,
    BY_CODE,
    BY_NAME,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    DType,
)
from graphkiln.pipeline.ops.registry import lowering, require_choice

_POWERS_OF_TWO = BY_NAME["float8_e8m0fnu"]


def dtype_of(code: int) -> DType:
    if code not in BY_CODE:
        raise Unsupported("it makes a tensor that is not numeric")
    return BY_CODE[code]


@lowering("Cast", widen=False)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = dtype_of(to)
    if dtype is x.dtype or not dtype.is_float or dtype.wide is dtype:
        return x.cast(dtype)
    if dtype is _POWERS_OF_TWO:
        return _to_power_of_two(x.cast(FLOAT64), bool(saturate), round_mode)
    exact = x.dtype.bits <= 16 or x.dtype is FLOAT32
    single = x.cast(FLOAT32) if exact else _rounded_to_odd(x.cast(FLOAT64))
    return (ir.clip(single, *dtype.limits) if saturate and dtype.bits == 8 else single).cast(dtype)


@lowering("CastLike", widen=False)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, to=like.dtype.code, saturate=saturate, round_mode=round_mode)


@lowering("BitCast", widen=False)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if dtype.bits != x.dtype.bits:
        raise Invalid(f"{x.dtype} and {dtype} differ in width")
    return x.cast(BOOL) if dtype is BOOL and x.dtype.is_integer else ir.bitcast(x, dtype)


def _rounded_to_odd(x: Tensor) -> Tensor:
    """Narrow to float32 with the last bit set if any were lost, so that no false tie arises."""
    nearest = x.cast(FLOAT32)
    back = nearest.cast(FLOAT64)
    truncated = ir.bitcast(nearest, INT32) - (abs(back) > abs(x)).cast(INT32)
    return ir.bitcast(truncated | ((back < x) | (back > x)).cast(INT32), FLOAT32)


def _to_power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    carries = {"up": 2**52 - 1, "nearest": 2**51, "down": 0}
    require_choice("rounding mode", round_mode, carries)
    bits = ir.bitcast(ir.minimum(abs(x), 2.0**128), INT64)
    code = ir.apply("shift_right", bits + carries[round_mode], 52) - (1023 - 127)
    fits = ~ir.is_nan(x) if saturate else (code >= 0) & (code <= 254) & ~ir.is_nan(x)
    return ir.bitcast(ir.where(fits, ir.clip(code, 0, 254), 255).cast(UINT8), _POWERS_OF_TWO)
