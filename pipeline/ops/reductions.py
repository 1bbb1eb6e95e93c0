"""Reductions over axes, and running totals along one."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT64, INT32, INT64
from graphkiln.pipeline.ops.activations import log1p
from graphkiln.pipeline.ops.registry import lowering

Reducer = Callable[[Tensor, Sequence[int], bool], Tensor]


def register_reduction(name: str, reducer: Reducer, axes_as_input_since: int = 18) -> None:
    @lowering(name)
    def by_attribute(x: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1) -> Tensor:
        return reducer(x, axes or range(x.rank), bool(keepdims))

    @lowering(name, since=axes_as_input_since)
    def by_input(
        x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        listed = ir.constant_ints(axes, "axes") if axes else []
        return reducer(x, listed or range(0 if noop_with_empty_axes else x.rank), bool(keepdims))


def _in_reals(reducer: Reducer) -> Reducer:
    """Let a reduction that takes a root or a logarithm work on integers too."""

    def through_double(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
        if x.dtype.is_float:
            return reducer(x, axes, keepdims)
        real, most = reducer(x.cast(FLOAT64), axes, keepdims), x.dtype.limits[1]
        return ir.where(real >= float(most), most, real.cast(x.dtype))  # No norm is negative.

    return through_double


def _mean(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    # The sum of small integers would overflow long before their mean.
    wide = x.cast(INT64) if x.dtype.is_integer and x.dtype.bits < 64 else x
    return ir.reduce_mean(wide, axes, keepdims).cast(x.dtype)


def _l1(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return ir.reduce_sum(abs(x), axes, keepdims)


def _sum_square(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return ir.reduce_sum(x * x, axes, keepdims)


def _l2(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return ir.sqrt(_sum_square(x, axes, keepdims))


def _log_sum(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return ir.log(ir.reduce_sum(x, axes, keepdims))


def _log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    peak = ir.reduce_max(x, axes, keepdims=True)
    shift = ir.where(abs(peak) < math.inf, peak, 0)  # Infinity less itself would be NaN.
    logarithm = _log_sum(ir.exp(x - shift), axes, keepdims)
    return logarithm + ir.reshape(shift, logarithm.shape)


register_reduction("ReduceSum", ir.reduce_sum, axes_as_input_since=13)
register_reduction("ReduceMean", _mean)
register_reduction("ReduceMax", ir.reduce_max)
register_reduction("ReduceMin", ir.reduce_min)
register_reduction("ReduceProd", partial(ir.reduce, "multiply"))
register_reduction("ReduceL1", _l1)
register_reduction("ReduceL2", _in_reals(_l2))
register_reduction("ReduceSumSquare", _sum_square)
register_reduction("ReduceLogSum", _in_reals(_log_sum))
register_reduction("ReduceLogSumExp", _in_reals(_log_sum_exp))


def position_of(extreme: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Return where the maximum or the minimum lies on an axis, which stays. NaN beats both.

    Two plain reductions vectorise, which one that carries a value and its position would not.
    """
    size, best = x.shape[axis], ir.reduce(extreme, x, axis, keepdims=True)
    counter = INT32 if dims.high(size) <= INT32.limits[1] else INT64

    def candidate(i: Index, k: Index) -> Scalar:
        value = x[ir.replaced(i, axis, *k)]
        found = ir.equal(value, best[i]) | ir.is_nan(value)
        return ir.where(found, ir.scalar(k[0], counter), 0 if last else size - 1)

    places = ir.reduction("maximum" if last else "minimum", best.shape, [size], candidate)
    return places.cast(INT64)


def _arg_extreme(
    extreme: str, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis = ir.normal_axis(axis, x.rank)
    others = ir.replaced(x.shape, axis)
    ir.require(dims.maximum(x.shape[axis] - 1, -dims.product(others)), "its axis is empty")
    places = position_of(extreme, x, axis, bool(select_last_index))
    return places if keepdims else ir.reshape(places, others)


lowering("ArgMax")(partial(_arg_extreme, "maximum"))
lowering("ArgMin")(partial(_arg_extreme, "minimum"))


def _accumulate(
    op: str, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    (along,) = ir.distinct_axes(ir.constant_ints(ir.reshape(axis, []), "axis"), x.rank)
    x = ir.flip(x, along) if reverse else x
    if exclusive:
        none = [0] * x.rank
        shifted = ir.pad(x, ir.replaced(none, along, 1), none, ir.identity(op, x.dtype))
        x = ir.narrow(shifted, along, 0, x.shape[along])
    totals = ir.scan(op, x, along)
    return ir.flip(totals, along) if reverse else totals


lowering("CumSum")(partial(_accumulate, "add"))
lowering("CumProd")(partial(_accumulate, "multiply"))


@lowering("LogCumSumExp")
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    def log_add_exp(a: Scalar, b: Scalar) -> Scalar:
        gap = ir.where(ir.equal(a, b), 0, -abs(a - b))  # Equal infinities have no difference.
        return ir.maximum(a, b) + log1p(ir.exp(gap))

    return ir.scan(log_add_exp, x, axis)
