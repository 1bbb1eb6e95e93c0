"""Running totals along an axis."""

from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.ops.activations import log1p
from graphkiln.pipeline.ops.registry import lowering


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
