"""Activation functions."""

import math
from functools import reduce
from typing import TypeVar

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.graph.dtypes import FLOAT32, FLOAT64
from graphkiln.pipeline.ops.registry import lowering, require_choice

T = TypeVar("T", Scalar, Tensor)

_FLOAT_MAX = FLOAT32.limits[1]
# A minimax fit to the normal tail over exp(-x * x / 2), within 2e-7 of it for x from 0 to 15.
_NORMAL_TAIL = (
    *(0.0351803602, -0.15514894, 0.202827368, -0.0504540186),
    *(0.126863737, 0.100423894, 0.120672994, 0.119634514),
)


@lowering("Relu")
def relu(x: Tensor) -> Tensor:
    return ir.maximum(x, 0)


@lowering("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ir.where(x < 0, x * alpha, x)


@lowering("PRelu", since=7)
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return ir.where(x < 0, x * ir.broadcast_to(slope, x.shape), x)


@lowering("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ir.where(x > alpha, x, 0)


@lowering("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ir.where(x < 0, _expm1(x) * alpha, x)


@lowering("Selu", since=6)
def selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@lowering("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ir.where(x < 0, _expm1(x / alpha) * alpha, x)


def _expm1(x: Tensor) -> Tensor:
    """Unlike libm's, this vectorises. Near 0, where exp(x) - 1 cancels, it takes the series."""
    if x.dtype is FLOAT64:
        return ir.apply("expm1", x)
    series = x + x * x * (x * (x * (1 / 24) + 1 / 6) + 0.5)
    return ir.where(abs(x) < 0.08, series, ir.exp(x) - 1)


@lowering("Softplus")
def softplus(x: Tensor) -> Tensor:
    return ir.maximum(x, 0) + log1p(ir.exp(-abs(x)))


def log1p(x: T) -> T:
    """Unlike libm's, this vectorises. The ratio undoes the rounding of 1 + x, which is finite."""
    rounded = 1 + x
    return ir.where(ir.equal(rounded, 1), x, ir.log(rounded) * (x / (rounded - 1)))


@lowering("Mish")
def mish(x: Tensor) -> Tensor:
    # tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2), and is 1 to the last bit from x = 20.
    e = ir.exp(ir.minimum(x, 20))
    n = e * (e + 2)
    return x * (n / (n + 2))


@lowering("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@lowering("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.dtype.is_float else x.cast(FLOAT64)
    shrunk = ir.where(real < -lambd, real + bias, ir.where(real > lambd, real - bias, 0))
    return shrunk.cast(x.dtype)


lowering("Sigmoid")(ir.sigmoid)


@lowering("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ir.clip(x * alpha + beta, 0, 1)


@lowering("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@lowering("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require_choice("approximation", approximate, ("none", "tanh"))
    # Neither form adds 1 to a function near -1, so small results keep their digits.
    if approximate == "tanh":
        return x * ir.sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    if x.dtype is FLOAT64:
        return x * 0.5 * (1 + ir.erf(x * math.sqrt(0.5)))
    return ir.pointwise(lambda element: element * _normal_probability(element), x)


def _normal_probability(x: Scalar) -> Scalar:
    """Return the area under the standard normal curve up to `x`."""
    t = 1 / (1 + abs(x) * 0.3)
    ratio = reduce(lambda total, c: (total + c) * t, _NORMAL_TAIL[1:], t * _NORMAL_TAIL[0])
    tail = ir.exp(x * x * -0.5) * ratio
    return ir.where(x < 0, tail, 1 - tail)


@lowering("Affine")  # ONNX dropped this operator and the next in opset 10.
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@lowering("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return ir.tanh(x * beta) * alpha


@lowering("Clip")
def clip_by_attributes(x: Tensor, *, min: float = -_FLOAT_MAX, max: float = _FLOAT_MAX) -> Tensor:
    return ir.clip(x, min, max)


@lowering("Clip", since=11)
def clip(x: Tensor, least: Tensor | None = None, most: Tensor | None = None) -> Tensor:
    """A missing bound is the type's last finite value, so no infinity passes."""
    lowest, highest = x.dtype.limits
    x = ir.maximum(x, ir.reshape(least, []) if least else lowest)
    return ir.minimum(x, ir.reshape(most, []) if most else highest)
