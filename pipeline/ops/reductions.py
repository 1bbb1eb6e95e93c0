"""Reductions over axes."""

from collections.abc import Callable, Sequence
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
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


register_reduction("ReduceSum", ir.reduce_sum, axes_as_input_since=13)
register_reduction("ReduceMean", ir.reduce_mean)
register_reduction("ReduceMax", ir.reduce_max)
register_reduction("ReduceMin", ir.reduce_min)
register_reduction("ReduceProd", partial(ir.reduce, "multiply"))
