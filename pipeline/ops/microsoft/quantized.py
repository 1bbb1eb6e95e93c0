"""Operators on bytes. A quantized operand is three inputs: its codes, a scale and a zero point."""

from typing import Any

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.graph.dtypes import FLOAT32, DType
from graphkiln.pipeline.ops import activations, pooling
from graphkiln.pipeline.ops.matmul import matmul_integer
from graphkiln.pipeline.ops.microsoft import DOMAIN, transformer
from graphkiln.pipeline.ops.operands import as_weight
from graphkiln.pipeline.ops.products import IntegerLinear, Part
from graphkiln.pipeline.ops.quantization import centred, dynamic_quantize_linear, to_codes
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.softmax import over_trailing_axes, softmax


def _real(codes: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    levels: Tensor = centred(codes, zero_point and ir.reshape(zero_point, [])).cast(FLOAT32)
    return levels * ir.reshape(scale, [])


def _codes(x: Tensor, dtype: DType, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    return to_codes(x / ir.reshape(scale, []), zero_point and ir.reshape(zero_point, []), dtype)


@lowering("QLinearAdd", domain=DOMAIN)
def add(*inputs: Tensor) -> Tensor:
    return _codes(_real(*inputs[:3]) + _real(*inputs[3:6]), inputs[0].dtype, *inputs[6:])


@lowering("QLinearMul", domain=DOMAIN)
def multiply(*inputs: Tensor) -> Tensor:
    return _codes(_real(*inputs[:3]) * _real(*inputs[3:6]), inputs[0].dtype, *inputs[6:])


@lowering("QLinearWhere", domain=DOMAIN)
def where(condition: Tensor, *inputs: Tensor) -> Tensor:
    chosen = ir.where(condition, _real(*inputs[:3]), _real(*inputs[3:6]))
    return _codes(chosen, inputs[0].dtype, *inputs[6:])


@lowering("QLinearConcat", domain=DOMAIN)
def concat(scale: Tensor, zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if len(inputs) % 3 or not all([*inputs[::3], *inputs[1::3]]):
        raise ir.Invalid("each of its parts needs codes, a scale and a zero point")
    parts = (_real(*inputs[n : n + 3]) for n in range(0, len(inputs), 3))
    return ir.concat([_codes(x, zero_point.dtype, scale, zero_point) for x in parts], axis)


@lowering("QLinearSigmoid", domain=DOMAIN)
def sigmoid(*inputs: Tensor) -> Tensor:
    return _codes(ir.sigmoid(_real(*inputs[:3])), inputs[0].dtype, *inputs[3:])


@lowering("QLinearLeakyRelu", domain=DOMAIN)
def leaky_relu(*inputs: Tensor, alpha: float = 0.01) -> Tensor:
    y = activations.leaky_relu(_real(*inputs[:3]), alpha=alpha)
    return _codes(y, inputs[0].dtype, *inputs[3:])


@lowering("QLinearSoftmax", domain=DOMAIN)
def quantized_softmax(*inputs: Tensor, opset: int, axis: int = -1) -> Tensor:
    x = _real(*inputs[:3])
    y = softmax(x, axis=axis) if opset >= 13 else over_trailing_axes(softmax, x, axis=axis)
    return _codes(y, inputs[0].dtype, *inputs[3:])


@lowering("QLinearGlobalAveragePool", domain=DOMAIN)
def global_average_pool(*inputs: Tensor, channels_last: int = 0) -> Tensor:
    axes = range(1, inputs[0].rank - 1) if channels_last else range(2, inputs[0].rank)
    y = ir.reduce_mean(_real(*inputs[:3]), axes, keepdims=True)
    return _codes(y, inputs[0].dtype, *inputs[3:])


@lowering("QLinearAveragePool", domain=DOMAIN)
def average_pool(
    *inputs: Tensor, pool: pooling.Pooling, channels_last: int = 0, count_include_pad: int = 0
) -> Tensor:
    channels = -1 if channels_last else 1
    x = ir.move_axis(_real(*inputs[:3]), channels, 1)
    y = pooling.average_pool(x, pool=pool, count_include_pad=count_include_pad)
    return _codes(ir.move_axis(y, 1, channels), inputs[0].dtype, *inputs[3:])


@lowering("QEmbedLayerNormalization", domain=DOMAIN)
def embed_layer_normalization(
    ids: Tensor, segments: Tensor | None, *others: Any, epsilon: float = 1e-12
) -> list[Tensor]:
    """Five tables of codes come before the mask, and then their scales and their zero points."""
    operands = zip(others[:5], others[6:11], others[11:], strict=True)
    words, positions, kinds, scale, shift = (x[0] and _real(*x) for x in operands)
    return transformer.embed_layer_normalization(
        ids, segments, words, positions, kinds, scale, shift, others[5], epsilon=epsilon
    )[:2]


@lowering("QGemm", domain=DOMAIN)
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left = ir.transpose(a, [1, 0] if transA else [0, 1])
    right = as_weight(ir.transpose(b, [1, 0] if transB else [0, 1]), b)
    sums = matmul_integer(left, right, a_zero_point, b_zero_point)
    levels: Tensor = (sums + ir.broadcast_to(c, sums.shape) if c else sums).cast(FLOAT32)
    scales = ir.reshape(a_scale, []) * b_scale * alpha
    if y_scale is None and y_zero_point is None:
        return levels * scales
    if y_scale is None or y_zero_point is None:
        raise Invalid("its result needs both a scale and a zero point, or neither")
    levels *= scales / ir.reshape(y_scale, [])
    return to_codes(levels, ir.reshape(y_zero_point, []), y_zero_point.dtype)


@lowering("MatMulIntegerToFloat", domain=DOMAIN, widen=False)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    plain = a_scale.size == 1 and (a_zero_point is None or a_zero_point.size == 1)
    if plain and (part := _packable(b, b_scale, b_zero_point, bias)):
        return ir.solve(IntegerLinear(a, [part], scale=a_scale, zero_point=a_zero_point))
    sums = matmul_integer(a, b, a_zero_point, b_zero_point).cast(FLOAT32)
    scales = a_scale.cast(FLOAT32) * b_scale.cast(FLOAT32)
    y = sums * ir.broadcast_to(ir.reshape(scales, []) if scales.size == 1 else scales, sums.shape)
    y = y + ir.broadcast_to(bias.cast(FLOAT32), y.shape) if bias else y
    return y.cast(a_scale.dtype)


@lowering("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_quantize_matmul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if part := _packable(b, b_scale, b_zero_point, bias):
        return ir.solve(IntegerLinear(a, [part]))
    codes, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


def _packable(
    b: Tensor, scales: Tensor, zero_points: Tensor | None, bias: Tensor | None
) -> Part | None:
    given = [x for x in (scales, zero_points) if x]
    if b.rank != 2 or b.size == 0 or scales.dtype is not FLOAT32:
        return None
    fixed = all(map(ir.is_weight, [b, *given])) and all(x.size in (1, b.shape[1]) for x in given)
    return Part(b, scales, zero_points, bias) if fixed else None
