"""Normalisations. The scheduler fuses each row's reductions with the loop over that row."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor, Unsupported
from graphkiln.pipeline.ops.casts import dtype_of
from graphkiln.pipeline.ops.registry import lowering


@lowering("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes = range(ir.normal_axis(axis, x.rank), x.rank)
    mean = ir.reduce_mean(x, axes, keepdims=True)
    centred = x - mean
    inverse = 1 / ir.sqrt(ir.reduce_mean(centred * centred, axes, keepdims=True) + epsilon)
    y = centred * inverse * ir.broadcast_to(scale, x.shape)
    y = y + ir.broadcast_to(bias, x.shape) if bias else y
    return [y, mean.cast(dtype_of(stash_type)), inverse.cast(dtype_of(stash_type))]


@lowering("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or not spatial:
        raise Unsupported("only inference, with one statistic for each channel, is supported")
    scale, bias, mean, variance = (per_channel(p, x) for p in (scale, bias, mean, variance))
    return (x - mean) * (scale / ir.sqrt(variance + epsilon)) + bias


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """Shape a vector so that it broadcasts along axis 1 of `x`."""
    return ir.reshape(vector.cast(x.dtype), [*x.shape[1:2], *[1] * (x.rank - 2)])
