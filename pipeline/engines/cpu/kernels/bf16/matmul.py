"""The call of bf16_matmul.h."""

from collections.abc import Iterator
from dataclasses import replace

from graphkiln.pipeline.engines.cpu.kernels.bf16.call import computes_in_bf16
from graphkiln.pipeline.engines.cpu.kernels.bf16.packing import PANEL
from graphkiln.pipeline.engines.cpu.kernels.candidates import AVOIDED, Accuracy, Candidate, Settings
from graphkiln.pipeline.engines.cpu.kernels.matmul.call import matmul_candidates
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.ops.products import MatrixProduct


def bf16_matmul(p: MatrixProduct, settings: Settings) -> Iterator[Candidate]:
    if not p.constant and computes_in_bf16(p.arithmetic, settings.target):
        pays = min(map(dims.high, p.b.shape[-2:])) >= PANEL
        for candidate in matmul_candidates("bf16_matmul", p, Accuracy.NARROW):
            yield replace(candidate, cost=candidate.cost / 2 if pays else AVOIDED)
