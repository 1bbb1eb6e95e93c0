"""Determinants."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Operand, Out, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT64
from graphkiln.pipeline.ops.registry import lowering


@lowering("Det")
def determinant(x: Tensor) -> Tensor:
    if x.rank < 2:
        raise Invalid("its input is not a matrix")
    order = ir.require_equal(x.shape[-2], x.shape[-1], "the numbers of its rows and its columns")
    (result,) = ir.call(
        "determinant",
        [Operand("matrices", x.cast(FLOAT64))],
        [Out("determinants", FLOAT64, x.shape[:-2])],
        {"count": dims.product(x.shape[:-2]), "order": order},
    )
    determinants: Tensor = result.cast(x.dtype)
    return determinants
