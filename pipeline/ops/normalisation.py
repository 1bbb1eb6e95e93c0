"""Normalisations. The scheduler fuses each row's reductions with the loop over that row.

A variance is always taken about the mean: the mean of squares less the squared mean cancels. Each
use subtracts the mean anew, which is cheaper than storing the difference.
"""

from collections.abc import Callable, Sequence
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32, FLOAT64
from graphkiln.pipeline.ops.casts import dtype_of
from graphkiln.pipeline.ops.registry import lowering


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance, with the axes kept."""
    return _moments(x, partial(_average, axes=axes))


def _moments(x: Tensor, average: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The mean of equal values must be that value, or its error would be what is normalised."""
    mean = average(x.cast(FLOAT64)).cast(x.dtype)
    if x.dtype is FLOAT64:  # No type is wider, so a second pass finds the error of the first.
        mean += average(x - mean)
    return mean, average(ir.pointwise(lambda a, b: (a - b) * (a - b), x, mean))


def _average(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Unlike `ir.reduce_mean`, this sums in the type of `x`, which is enough for squares."""
    sums = ir.reduce_sum(x, axes, keepdims=True)
    return sums / dims.product(x.shape[axis] for axis in sorted({a % x.rank for a in axes}))


def stashed(statistic: Tensor, stash_type: int) -> Tensor:
    """Exporters that write a `stash_type` of 0, which is no type, mean the default."""
    return statistic.cast(dtype_of(stash_type) if stash_type else FLOAT32)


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
    mean, variance = moments(x, range(ir.normal_axis(axis, x.rank), x.rank))
    deviation = ir.sqrt(variance + epsilon)
    y = (x - mean) / deviation * ir.broadcast_to(scale.cast(x.dtype), x.shape)
    y = y + ir.broadcast_to(bias.cast(x.dtype), x.shape) if bias else y
    return [y, stashed(mean, stash_type), stashed(1 / deviation, stash_type)]


@lowering("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    unit = x / root_mean_square(x, axis, epsilon)
    return unit.cast(scale.dtype) * ir.broadcast_to(scale, x.shape)


def root_mean_square(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """Over the axes from `axis` on, which are kept."""
    return ir.sqrt(_average(x * x, range(ir.normal_axis(axis, x.rank), x.rank)) + epsilon)


@lowering("BatchNormalization", since=7)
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
) -> list[Tensor]:
    def spread(p: Tensor) -> Tensor:
        return per_channel(p, x) if spatial else ir.reshape(p.cast(x.dtype), x.shape[1:])

    if training_mode:
        centre, width = moments(x, [0, *range(2, x.rank)])
        running = [
            old * momentum + ir.reshape(new, old.shape).cast(old.dtype) * (1 - momentum)
            for old, new in ((mean, centre), (variance, width))
        ]
    else:
        centre, width, running = spread(mean), spread(variance), []
    return [(x - centre) * (spread(scale) / ir.sqrt(width + epsilon)) + spread(bias), *running]


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """Shape a vector so that it broadcasts along axis 1 of `x`."""
    return ir.reshape(vector.cast(x.dtype), [*x.shape[1:2], *[1] * (x.rank - 2)])


@lowering("InstanceNormalization", since=6)
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    mean, variance = moments(x, range(2, x.rank))
    gain = per_channel(scale, x) / ir.sqrt(variance + epsilon)
    return (x - mean) * gain + per_channel(bias, x)


@lowering("GroupNormalization", since=18)
def group_normalization_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    members = [num_groups, x.shape[1] // max(num_groups, 1)]
    scale, bias = (ir.broadcast_to(ir.unsqueeze(p, 1), members) for p in (scale, bias))
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@lowering("GroupNormalization", since=21)
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    ir.require(num_groups - 1, "its number of groups is not positive")
    batch, channels, *space = x.shape
    ir.require(-(channels % num_groups), f"{channels} channels do not make {num_groups} groups")
    grouped = [batch, num_groups, channels // num_groups]

    def group_mean(values: Tensor) -> Tensor:
        # Summing each channel first keeps the long loops whole, wherever the channels lie.
        sums = ir.reduce_sum(values, range(2, x.rank), keepdims=True)
        totals = ir.reduce_sum(ir.reshape(sums, grouped), 2, keepdims=True)
        each = ir.reshape(ir.broadcast_to(totals, grouped), sums.shape)
        return each / dims.product([grouped[2], *space])

    mean, variance = _moments(x, group_mean)
    gain = per_channel(scale, x) / ir.sqrt(variance + epsilon)
    return (x - mean) * gain + per_channel(bias, x)


@lowering("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    mean, variance = moments(x, axes or range(x.rank))
    return (x - mean) / (ir.sqrt(variance) + epsilon)


@lowering("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise Invalid(f"its p is {p}, not 1 or 2")
    total = ir.reduce_sum(abs(x) if p == 1 else x * x, axis, keepdims=True)
    norm = total if p == 1 else ir.sqrt(total)
    return ir.where(ir.equal(norm, 0), 0, x / norm)


@lowering("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    ir.require(size - 1, "its size is not positive")
    ir.require(x.rank - 2, "its input has no channels")
    before, after = (ir.replaced([0] * x.rank, 1, n) for n in ((size - 1) // 2, size // 2))
    squares = ir.pad(x * x, before, after, 0)
    sums = ir.reduction(
        "add", x.shape, [size], lambda i, k: squares[ir.replaced(i, 1, i[1] + k[0])]
    )
    base = sums * (alpha / size) + bias
    # libm's pow does not vectorise.
    if beta == 0.75:
        return x / (ir.sqrt(base) * ir.sqrt(ir.sqrt(base)))
    if bias > 0 and alpha >= 0:
        return x * ir.exp(ir.log(base) * -beta)
    return x * ir.apply("power", base, -beta)
