"""Softmax and its relatives. Long rows of float32 are a problem for a kernel; all else is loops."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.ops.activations import log1p
from graphkiln.pipeline.ops.reductions import position_of
from graphkiln.pipeline.ops.registry import lowering

_LONG_ROW = 32  # Shorter rows gain more by sharing loops with their neighbours.


@dataclass(frozen=True)
class Softmax(ir.Problem):
    x: Tensor  # Float32, and normalised along its last axis.
    logarithmic: bool
    definition: Tensor = field(repr=False)

    def results(self) -> list[ir.TensorType]:
        return [(FLOAT32, self.x.shape)]

    def loops(self) -> Tensor:
        return self.definition


@lowering("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    # Shifting by the maximum keeps exp() finite and cancels in the ratio.
    weights = ir.exp(x - ir.reduce_max(x, axis, keepdims=True))
    loops = weights * (1 / ir.reduce_sum(weights, axis, keepdims=True))
    return _kernel_or(loops, x, axis, logarithmic=False)


@lowering("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    # The peak's own term, 1, is kept out of the sum: beside it, small terms would round away.
    # Each use subtracts the peak anew, which is cheaper than storing the difference.
    peak = ir.reduce_max(x, axis, keepdims=True)
    lower = ir.pointwise(lambda d: ir.where(ir.equal(d, 0), 0, ir.exp(d)), x - peak)
    ties = ir.reduce_sum(ir.equal(x - peak, 0).cast(x.dtype), axis, keepdims=True)
    loops = (x - peak) - log1p(ir.reduce_sum(lower, axis, keepdims=True) + (ties - 1))
    return _kernel_or(loops, x, axis, logarithmic=True)


def _kernel_or(loops: Tensor, x: Tensor, axis: int, *, logarithmic: bool) -> Tensor:
    along_rows = ir.normal_axis(axis, x.rank) == x.rank - 1
    if x.dtype is not FLOAT32 or not along_rows or dims.typical(x.shape[-1]) < _LONG_ROW:
        return loops
    return ir.solve(Softmax(x, logarithmic, loops))


@lowering("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = ir.normal_axis(axis, x.rank)
    first = position_of("maximum", x, axis)
    return ir.Map(
        x.shape, lambda *i: ir.equal(first[ir.replaced(i, axis, 0)], i[axis]).cast(x.dtype)
    )


def over_trailing_axes(function: Callable[[Tensor], Tensor], x: Tensor, *, axis: int = 1) -> Tensor:
    """Before opset 13, these operators take all the axes from `axis` on as one."""
    axis = ir.normal_axis(axis, x.rank)
    rows = ir.reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:])])
    return ir.reshape(function(rows), x.shape)


lowering("Softmax")(partial(over_trailing_axes, softmax))
lowering("LogSoftmax")(partial(over_trailing_axes, log_softmax))
lowering("Hardmax")(partial(over_trailing_axes, hardmax))
