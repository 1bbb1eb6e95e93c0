"""Pointwise arithmetic, comparison and logic."""

from functools import partial, reduce

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.graph.dtypes import FLOAT64
from graphkiln.pipeline.ops.casts import dtype_of as dtype_of
from graphkiln.pipeline.ops.registry import lowering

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
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
}
for _name, _primitive in _PRIMITIVES.items():
    lowering(_name)(partial(ir.apply, _primitive))


@lowering("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@lowering("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@lowering("Not", "BitwiseNot")
def invert(x: Tensor) -> Tensor:
    return ~x


@lowering("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    require_divisor(b)
    return a / b


def require_divisor(b: Tensor) -> None:
    if b.dtype.is_integer:
        ir.require_all(~ir.equal(b, 0), "an integer is divided by zero")


@lowering("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    exponent = ir.known(y) if y.size == 1 else None
    if exponent is not None and exponent.item() in (1, 2, 3, 4):
        return ir.expand(reduce(Tensor.__mul__, [x] * int(exponent.item())), y.shape)
    if x.dtype.is_float or not y.dtype.is_float:
        return ir.apply("power", x, y.cast(x.dtype))
    return ir.apply("power", x.cast(FLOAT64), y.cast(FLOAT64)).cast(x.dtype)


@lowering("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@lowering("Max")
def maximum(*inputs: Tensor) -> Tensor:
    return reduce(ir.maximum, inputs)


@lowering("Min")
def minimum(*inputs: Tensor) -> Tensor:
    return reduce(ir.minimum, inputs)


@lowering("Sum")
def total(*inputs: Tensor) -> Tensor:
    return reduce(Tensor.__add__, inputs)


@lowering("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return ir.is_nan(x)


@lowering("Where", widen=False)
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ir.where(condition, a, b)
