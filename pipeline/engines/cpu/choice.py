"""The table of kernel families, from whose candidates `chooser.py` picks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import get_type_hints

from graphkiln.pipeline.codegen.ir import Problem, Tensor
from graphkiln.pipeline.engines.cpu.chooser import Chooser
from graphkiln.pipeline.engines.cpu.kernels.attention.call import attention
from graphkiln.pipeline.engines.cpu.kernels.bf16.attention import bf16_attention
from graphkiln.pipeline.engines.cpu.kernels.bf16.call import (
    bf16_columns,
    bf16_convolution,
    bf16_product,
)
from graphkiln.pipeline.engines.cpu.kernels.bf16.chain import bf16_chain
from graphkiln.pipeline.engines.cpu.kernels.bf16.matmul import bf16_matmul
from graphkiln.pipeline.engines.cpu.kernels.bf16.winograd import bf16_winograd
from graphkiln.pipeline.engines.cpu.kernels.block_gemm.call import block_products
from graphkiln.pipeline.engines.cpu.kernels.candidates import Family, Settings, always
from graphkiln.pipeline.engines.cpu.kernels.chain.call import chain
from graphkiln.pipeline.engines.cpu.kernels.convolution.call import direct
from graphkiln.pipeline.engines.cpu.kernels.depthwise.call import depthwise
from graphkiln.pipeline.engines.cpu.kernels.determinant.call import determinant
from graphkiln.pipeline.engines.cpu.kernels.forest.call import forest
from graphkiln.pipeline.engines.cpu.kernels.fourier.call import fourier
from graphkiln.pipeline.engines.cpu.kernels.gemm.call import gemm, packed_columns, product_as_linear
from graphkiln.pipeline.engines.cpu.kernels.integer_convolution.call import (
    integer_convolution,
    integer_depthwise,
)
from graphkiln.pipeline.engines.cpu.kernels.integer_convolution.winograd import integer_winograd
from graphkiln.pipeline.engines.cpu.kernels.integer_gemm.call import integer_gemm
from graphkiln.pipeline.engines.cpu.kernels.matmul.call import matmul
from graphkiln.pipeline.engines.cpu.kernels.random.call import random_key
from graphkiln.pipeline.engines.cpu.kernels.roi_align.call import roi_align
from graphkiln.pipeline.engines.cpu.kernels.softmax.call import softmax
from graphkiln.pipeline.engines.cpu.kernels.sort.call import sort, suppression
from graphkiln.pipeline.engines.cpu.kernels.winograd.call import winograd

# Each solves the problem that it takes. Of candidates that cost the same, the earlier row's wins.
FAMILIES: list[Family] = [
    bf16_convolution,
    bf16_winograd,
    bf16_product,
    bf16_columns,
    bf16_matmul,
    bf16_attention,
    bf16_chain,
    direct,
    depthwise,
    winograd,
    chain,
    product_as_linear,
    matmul,
    gemm,
    packed_columns,
    always(integer_gemm),
    integer_convolution,
    integer_depthwise,
    integer_winograd,
    attention,
    always(softmax),
    always(sort),
    always(suppression),
    always(fourier),
    always(roi_align),
    always(forest),
    always(random_key),
    block_products,
    always(determinant),
]


@dataclass(frozen=True)
class Solver:
    """Asks the families for a problem's candidates, and lowers the one that is chosen."""

    settings: Settings
    chooser: Chooser

    def __call__(self, problem: Problem) -> Sequence[Tensor]:
        families = (family for family in FAMILIES if _problem_of(family) is type(problem))
        candidates = [each for family in families for each in family(problem, self.settings)]
        key = problem.key + (" plain" if self.settings.options.plain_arithmetic else "")
        return self.chooser.solve(problem, key, candidates)

    def with_plain_arithmetic(self) -> "Solver":
        options = self.settings.options.model_copy(update={"plain_arithmetic": True})
        return replace(self, settings=replace(self.settings, options=options))


@cache
def _problem_of(family: Family) -> object:
    return next(iter(get_type_hints(family).values()))
