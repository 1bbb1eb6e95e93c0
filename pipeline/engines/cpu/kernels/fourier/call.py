"""The call of fourier.h."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Operand, Out, Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.ops.signal import Fourier


def fourier(problem: Fourier, settings: Settings) -> list[Tensor]:
    *rows, length, parts = problem.signal.shape
    fields = {"rows": dims.product(rows), "length": length, "parts": parts, "bins": problem.bins}
    out = Out("spectrum", *problem.results()[0])
    return ir.call("fourier", [Operand("signal", problem.signal)], [out], fields)
