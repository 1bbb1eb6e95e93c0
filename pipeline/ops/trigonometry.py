"""Sin, Cos, Tan and Atan. In float32 they are plain arithmetic, which unlike libm's vectorises."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.graph.dtypes import FLOAT32, FLOAT64
from graphkiln.pipeline.ops.registry import lowering

# 1 / (2 pi) to 203 binary places, in pieces of 29 bits: a float32 times each is exact in float64.
_TURNS_PER_RADIAN = 0x145F306DC9C882A53F84EAFA3EA69BB81B6C52B3278872083FC
_PIECES = [
    math.ldexp(_TURNS_PER_RADIAN >> (203 - end) & (2**29 - 1), -end) for end in range(29, 146, 29)
]
_TAIL = math.ldexp(_TURNS_PER_RADIAN & (2**58 - 1), -203)  # Too small to make a whole turn.
# Taylor's series, highest power first. Over a quarter turn it is within 7e-10.
_SERIES = [(-1) ** (n // 2) * math.tau**n / math.factorial(n) for n in range(13, 0, -2)]
# The arctangent's, in the square of an argument up to tan(pi / 8), where it is within 7e-9.
_ARCTANGENT_SERIES = [(-1) ** (n // 2) / n for n in range(17, 0, -2)]


def _turns(x: Scalar) -> Scalar:
    """Return an angle as a part of a turn, from -1/2 to 1/2. Even the largest loses nothing."""
    wide = x.cast(FLOAT64)
    parts = (_fraction(wide * piece) for piece in _PIECES)
    return _fraction(reduce(Scalar.__add__, parts) + wide * _TAIL)


def _fraction(x: Scalar) -> Scalar:
    return x - ir.round_even(x)


def _series(t: Scalar, coefficients: Sequence[float] = _SERIES) -> Scalar:
    square, total = t * t, ir.scalar(coefficients[0], t.dtype)
    for coefficient in coefficients[1:]:
        total = total * square + coefficient
    return t * total


def _sine(x: Scalar) -> Scalar:
    t = _turns(x)
    mirrored = ir.where(t > 0.25, 0.5 - t, ir.where(t < -0.25, -0.5 - t, t))
    return ir.where(ir.equal(x, 0), x.cast(FLOAT64), _series(mirrored))  # Zero keeps its sign.


def _cosine(x: Scalar) -> Scalar:
    return _series(0.25 - abs(_turns(x)))


def _tangent(x: Scalar) -> Scalar:
    return _sine(x) / _cosine(x)


def _arctangent(x: Scalar) -> Scalar:
    """Turn the angle back by a quarter or by half of pi, whichever leaves it nearest to 0."""
    size = abs(x)
    steep, slanted = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    rise = ir.where(steep, -1, ir.where(slanted, size - 1, size))
    run = ir.where(steep, size, ir.where(slanted, size + 1, 1))
    rest = _series(rise / run, _ARCTANGENT_SERIES)
    angle = ir.where(steep, rest + math.pi / 2, ir.where(slanted, rest + math.pi / 4, rest))
    return ir.where(ir.equal(x, 0), x, ir.where(x < 0, -angle, angle))


def _circular(primitive: str, function: Callable[[Scalar], Scalar], x: Tensor) -> Tensor:
    if x.dtype is not FLOAT32:
        return ir.apply(primitive, x)
    return ir.pointwise(lambda element: function(element).cast(FLOAT32), x)


lowering("Sin")(partial(_circular, "sin", _sine))
lowering("Cos")(partial(_circular, "cos", _cosine))
lowering("Tan")(partial(_circular, "tan", _tangent))
lowering("Atan")(partial(_circular, "atan", _arctangent))
