"""The scalar operations: for each, what it means in NumPy, in C and on symbolic integers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import Array


@dataclass(frozen=True)
class Primitive:
    """In `c`, {0}, {1} and {2} are the operands, and {f} is libm's suffix for their type."""

    numpy: Callable[..., Any]
    c: str
    c_float: str | None = None  # Where floats need another spelling than integers.
    symbolic: Callable[..., Dim | None] | None = None  # None declines.
    cost: int = 1  # Roughly, in vector instructions.
    compares: bool = False


def _in_double(function: Callable[..., Any]) -> Callable[..., Array]:
    # NumPy's float32 routines differ in the last bit from one CPU to the next.
    def rounded(*args: Array) -> Array:
        return np.asarray(function(*[a.astype(np.float64) for a in args])).astype(args[0].dtype)

    return rounded


def _inline(name: str, function: Callable[..., Any], cost: int) -> Primitive:
    return Primitive(_in_double(function), f"kiln_{name}{{f}}({{0}})", cost=cost)


def _libm(name: str, function: Callable[..., Any]) -> Primitive:
    return Primitive(_in_double(function), f"__builtin_{name}{{f}}({{0}})", cost=100)


def _quotient(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return _in_double(np.power)(a, b)
    inverse = np.where(abs(a) == 1, np.where(b % 2, a, 1), 0)
    return np.where(b < 0, inverse, np.power(a, np.maximum(b, 0))).astype(a.dtype)


def _if_positive(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    # Only here do C's division and Python's agree. Lowerings check for a divisor of 0.
    return lambda a, b: function(a, b) if dims.proves(a) and dims.proves(b) and b != 0 else None


def _if_flags(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    def on_flags(a: Dim, b: Dim) -> Dim | None:
        flags = all(dims.low(x) >= 0 and dims.high(x) <= 1 for x in (a, b))
        return function(a, b) if flags else None

    return on_flags


PRIMITIVES = {
    "add": Primitive(np.add, "{0} + {1}", symbolic=lambda a, b: a + b),
    "subtract": Primitive(np.subtract, "{0} - {1}", symbolic=lambda a, b: a - b),
    "multiply": Primitive(np.multiply, "{0} * {1}", symbolic=lambda a, b: a * b),
    "negate": Primitive(np.negative, "-{0}", symbolic=lambda a: -a),
    # Integer division truncates. It gives 0 for a divisor of 0, which lowerings check for.
    "divide": Primitive(
        _quotient, "KILN_DIVIDE({0}, {1})", "{0} / {1}", _if_positive(lambda a, b: a // b), cost=4
    ),
    "remainder": Primitive(
        np.fmod,
        "KILN_REMAINDER({0}, {1})",
        "__builtin_fmod{f}({0}, {1})",
        _if_positive(lambda a, b: a % b),
        cost=40,
    ),
    "power": Primitive(_power, "kiln_power({0}, {1})", "__builtin_pow{f}({0}, {1})", cost=100),
    "absolute": Primitive(
        np.abs, "{0} < 0 ? -{0} : {0}", "__builtin_fabs{f}({0})", lambda a: dims.maximum(a, -a)
    ),
    # Both give NaN if either operand is NaN.
    "maximum": Primitive(
        np.maximum, "{0} > {1} ? {0} : {1}", "{0} > {1} | {0} != {0} ? {0} : {1}", dims.maximum
    ),
    "minimum": Primitive(
        np.minimum, "{0} < {1} ? {0} : {1}", "{0} < {1} | {0} != {0} ? {0} : {1}", dims.minimum
    ),
    "equal": Primitive(np.equal, "{0} == {1}", symbolic=dims.equals, compares=True),
    "less": Primitive(
        np.less, "{0} < {1}", symbolic=lambda a, b: dims.holds(b - a - 1), compares=True
    ),
    "less_equal": Primitive(
        np.less_equal, "{0} <= {1}", symbolic=lambda a, b: dims.holds(b - a), compares=True
    ),
    "where": Primitive(np.where, "{0} ? {1} : {2}", symbolic=dims.choose),
    "and": Primitive(np.bitwise_and, "{0} & {1}", symbolic=_if_flags(dims.minimum)),
    "or": Primitive(np.bitwise_or, "{0} | {1}", symbolic=_if_flags(dims.maximum)),
    "xor": Primitive(
        np.bitwise_xor, "{0} ^ {1}", symbolic=_if_flags(lambda a, b: 1 - dims.equals(a, b))
    ),
    # A count that is negative, or the type's width or more, shifts every bit out.
    "shift_left": Primitive(np.left_shift, "KILN_SHIFT_LEFT({0}, {1})"),
    "shift_right": Primitive(np.right_shift, "KILN_SHIFT_RIGHT({0}, {1})"),
    "floor": Primitive(np.floor, "__builtin_floor{f}({0})"),
    "ceil": Primitive(np.ceil, "__builtin_ceil{f}({0})"),
    "round_even": Primitive(np.rint, "__builtin_rint{f}({0})"),
    "sqrt": Primitive(np.sqrt, "__builtin_sqrt{f}({0})", cost=6),
    "exp": _inline("exp", np.exp, 16),
    "log": _inline("log", np.log, 24),
    "tanh": _inline("tanh", np.tanh, 28),
    "erf": _inline("erf", np.vectorize(math.erf, otypes=[float]), 30),
    "expm1": _libm("expm1", np.expm1),
    "log1p": _libm("log1p", np.log1p),
    **{name: _libm(name, getattr(np, name)) for name in ("sin", "cos", "tan", "sinh", "cosh")},
    **{
        f"a{name}": _libm(f"a{name}", getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
}
