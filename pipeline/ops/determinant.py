"""Determinants."""

from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.graph.dtypes import FLOAT64
from graphkiln.pipeline.ops.registry import lowering


@dataclass(frozen=True)
class Determinant(ir.Problem):
    matrices: Tensor  # Square, and float64.

    def results(self) -> list[ir.TensorType]:
        return [(FLOAT64, self.matrices.shape[:-2])]


@lowering("Det")
def determinant(x: Tensor) -> Tensor:
    if x.rank < 2:
        raise Invalid("its input is not a matrix")
    ir.require_equal(x.shape[-2], x.shape[-1], "the numbers of its rows and its columns")
    return ir.solve(Determinant(x.cast(FLOAT64))).cast(x.dtype)
