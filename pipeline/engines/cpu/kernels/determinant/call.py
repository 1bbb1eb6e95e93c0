"""The call of determinant.h."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Operand, Out, Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.ops.determinant import Determinant


def determinant(problem: Determinant, settings: Settings) -> list[Tensor]:
    x = problem.matrices
    out = Out("determinants", x.dtype, x.shape[:-2])
    fields = {"count": dims.product(out.shape), "order": x.shape[-1]}
    return ir.call("determinant", [Operand("matrices", x)], [out], fields)
