"""The call of softmax.h."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Operand, Out, Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.ops.softmax import Softmax


def softmax(problem: Softmax, settings: Settings) -> list[Tensor]:
    x = problem.x
    fields = {"rows": dims.product(x.shape[:-1]), "length": x.shape[-1]}
    fields["logarithmic"] = int(problem.logarithmic)
    out = Out("output", x.dtype, x.shape, overwrites="input")
    return ir.call("softmax", [Operand("input", x)], [out], fields)
