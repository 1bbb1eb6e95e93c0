"""Pointwise arithmetic, comparison and logic."""

import math
from functools import partial, reduce

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.graph.dtypes import FLOAT32, FLOAT64
from graphkiln.pipeline.ops.registry import lowering, require_choice

_PRIMITIVES = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negate",
    "Abs": "absolute",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Round": "round_even",
    **{name: name.lower() for name in ("And", "Or", "Xor", "Floor", "Ceil", "Sqrt")},
    **{name: name.lower() for name in ("Exp", "Expm1", "Log", "Log1p", "Erf")},
    **{name: name.lower() for name in ("Asin", "Acos")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
}
for _name, _primitive in _PRIMITIVES.items():
    lowering(_name)(partial(ir.apply, _primitive))
lowering("Greater")(Tensor.__gt__)
lowering("GreaterOrEqual")(Tensor.__ge__)
lowering("Not", "BitwiseNot")(Tensor.__invert__)
lowering("IsNaN")(ir.is_nan)
lowering("Where", widen=False)(ir.where)


@lowering("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    require_divisor(b)
    return a / b


def require_divisor(b: Tensor) -> None:
    if b.dtype.is_integer:
        ir.require_all(~ir.equal(b, 0), "an integer is divided by zero")


@lowering("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    require_divisor(b)
    if fmod:
        return ir.apply("remainder", a, b)
    rest = floor_modulo(a, b)
    if not a.dtype.is_float:
        return rest
    return ir.where(ir.equal(rest, 0), ir.where(b < 0, -abs(rest), abs(rest)), rest)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Divide integers, rounding down."""
    return a / b - _has_other_sign(ir.apply("remainder", a, b), b).cast(a.dtype)


def floor_modulo(a: Tensor, b: Tensor) -> Tensor:
    """Return the remainder that has the divisor's sign."""
    rest = ir.apply("remainder", a, b)
    return ir.where(_has_other_sign(rest, b), rest + b, rest)


def _has_other_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


@lowering("BitShift")
def shift(x: Tensor, counts: Tensor, *, direction: str) -> Tensor:
    require_choice("direction", direction, ("LEFT", "RIGHT"))
    return ir.apply(f"shift_{direction.lower()}", x, counts)


@lowering("Sign")
def sign(x: Tensor) -> Tensor:
    signs = (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    return ir.where(ir.is_nan(x), x, signs) if x.dtype.is_float else signs


@lowering("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    exponent = ir.known(y) if y.size == 1 else None
    if exponent is not None and (cheap := _cheap_power(x, exponent.item())):
        return ir.expand(cheap, y.shape)
    if x.dtype is y.dtype or not (x.dtype.is_float or y.dtype.is_float):
        return ir.apply("power", x, y.cast(x.dtype))
    return ir.apply("power", x.cast(FLOAT64), y.cast(FLOAT64)).cast(x.dtype)


def _cheap_power(x: Tensor, exponent: float) -> Tensor | None:
    """The powers that models mostly take need no call to libm, and so they vectorise."""
    if x.dtype is FLOAT32 and exponent in (-2, 4):  # Like pow, these then round only once.
        wide = _cheap_power(x.cast(FLOAT64), exponent)
        return wide and wide.cast(FLOAT32)
    if x.dtype.is_float and exponent in (-0.5, -1, -2):
        divisor = _cheap_power(x, -exponent)
        return divisor and 1 / divisor
    if exponent in (1, 2, 3, 4):
        return reduce(Tensor.__mul__, [x] * int(exponent))
    return _root(x) if exponent == 0.5 and x.dtype.is_float else None


def _root(x: Tensor) -> Tensor:
    """Unlike sqrt, pow drops the sign of zero and of infinity."""
    return ir.where(ir.equal(x, -math.inf), math.inf, abs(ir.sqrt(x)))


@lowering("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


def _fold(primitive: str, *inputs: Tensor) -> Tensor:
    return reduce(partial(ir.apply, primitive), inputs)


lowering("Max")(partial(_fold, "maximum"))
lowering("Min")(partial(_fold, "minimum"))
lowering("Sum")(partial(_fold, "add"))


@lowering("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return _fold("add", *inputs) / len(inputs)


@lowering("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    above = ir.equal(x, math.inf) & bool(detect_positive)
    return above | (ir.equal(x, -math.inf) & bool(detect_negative))
