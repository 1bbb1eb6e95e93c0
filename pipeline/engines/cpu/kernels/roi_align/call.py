"""The call of roi_align.h."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Operand, Out, Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.ops.regions import RoiAlign


def roi_align(problem: RoiAlign, settings: Settings) -> list[Tensor]:
    names = ("images", "image_numbers", "starts", "sizes")
    operands = [Operand(name, getattr(problem, name)) for name in names]
    out = Out("pooled", *problem.results()[0])
    fields = dict(zip(("regions", "rows", "columns", "channels"), out.shape, strict=True))
    fields |= {"height": problem.images.shape[1], "width": problem.images.shape[2]}
    fields |= {"samples": problem.samples, "takes_maximum": int(problem.takes_maximum)}
    return ir.call("roi_align", operands, [out], fields)
