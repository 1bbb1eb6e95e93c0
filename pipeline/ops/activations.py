"""Activation functions."""

import math

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.ops.registry import lowering


@lowering("Relu")
def relu(x: Tensor) -> Tensor:
    return ir.maximum(x, 0)


@lowering("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ir.where(x < 0, x * alpha, x)


@lowering("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return ir.sigmoid(x)


@lowering("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ir.clip(x * alpha + beta, 0, 1)


@lowering("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * 0.5 * (1 + ir.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    if approximate != "none":
        raise Invalid(f"there is no approximation {approximate!r}")
    return x * 0.5 * (1 + ir.erf(x * math.sqrt(0.5)))


@lowering("Clip")
def clip_by_attributes(x: Tensor, *, min: float = -3.402823e38, max: float = 3.402823e38) -> Tensor:
    return ir.clip(x, min, max)


@lowering("Clip", since=11)
def clip(x: Tensor, least: Tensor | None = None, most: Tensor | None = None) -> Tensor:
    x = x if least is None else ir.maximum(x, ir.reshape(least, []))
    return x if most is None else ir.minimum(x, ir.reshape(most, []))


@lowering("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    # Shifting by the maximum keeps exp() finite and cancels in the ratio.
    weights = ir.exp(x - ir.reduce_max(x, axis, keepdims=True))
    return weights * (1 / ir.reduce_sum(weights, axis, keepdims=True))


@lowering("Softmax")
def softmax_of_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = ir.normal_axis(axis, x.rank)
    rows = ir.reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:])])
    return ir.reshape(softmax(rows), x.shape)
