"""The table of kernel families, and the one place that chooses among their candidates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from graphkiln.pipeline.codegen.ir import Problem, Tensor
from graphkiln.pipeline.engines.cpu.kernels.attention.call import attention
from graphkiln.pipeline.engines.cpu.kernels.block_gemm.call import block_products
from graphkiln.pipeline.engines.cpu.kernels.candidates import Candidate, Family, Settings, always
from graphkiln.pipeline.engines.cpu.kernels.chain.call import Chain, chain
from graphkiln.pipeline.engines.cpu.kernels.convolution.call import direct
from graphkiln.pipeline.engines.cpu.kernels.depthwise.call import depthwise
from graphkiln.pipeline.engines.cpu.kernels.determinant.call import determinant
from graphkiln.pipeline.engines.cpu.kernels.forest.call import forest
from graphkiln.pipeline.engines.cpu.kernels.fourier.call import fourier
from graphkiln.pipeline.engines.cpu.kernels.gemm.call import (
    PackedColumns,
    gemm,
    packed_columns,
    product_as_linear,
)
from graphkiln.pipeline.engines.cpu.kernels.integer_gemm.call import integer_gemm
from graphkiln.pipeline.engines.cpu.kernels.matmul.call import matmul
from graphkiln.pipeline.engines.cpu.kernels.random.call import random_key
from graphkiln.pipeline.engines.cpu.kernels.roi_align.call import roi_align
from graphkiln.pipeline.engines.cpu.kernels.softmax.call import softmax
from graphkiln.pipeline.engines.cpu.kernels.sort.call import sort, suppression
from graphkiln.pipeline.engines.cpu.kernels.winograd.call import winograd
from graphkiln.pipeline.ops.attention import Attention
from graphkiln.pipeline.ops.convolution import Convolution
from graphkiln.pipeline.ops.determinant import Determinant
from graphkiln.pipeline.ops.microsoft.blocks import BlockProduct
from graphkiln.pipeline.ops.ml.forest import Voting
from graphkiln.pipeline.ops.products import FloatLinear, IntegerLinear, MatrixProduct
from graphkiln.pipeline.ops.random import RandomKey
from graphkiln.pipeline.ops.regions import RoiAlign
from graphkiln.pipeline.ops.signal import Fourier
from graphkiln.pipeline.ops.softmax import Softmax
from graphkiln.pipeline.ops.sorting import Sort, Suppression
from graphkiln.runtime.description import KernelChoice

# Of candidates that cost the same, the earlier row's wins.
FAMILIES: list[tuple[type[Problem], Family]] = [
    (Convolution, direct),
    (Convolution, depthwise),
    (Convolution, winograd),
    (Chain, always("chain", chain)),
    (MatrixProduct, product_as_linear),
    (MatrixProduct, matmul),
    (FloatLinear, gemm),
    (PackedColumns, packed_columns),
    (IntegerLinear, always("integer_gemm", integer_gemm)),
    (Attention, always("attention", attention)),
    (Softmax, always("softmax", softmax)),
    (Sort, always("sort", sort)),
    (Suppression, always("suppression", suppression)),
    (Fourier, always("fourier", fourier)),
    (RoiAlign, always("roi_align", roi_align)),
    (Voting, always("forest", forest)),
    (RandomKey, always("random_key", random_key)),
    (BlockProduct, block_products),
    (Determinant, always("determinant", determinant)),
]

Choose = Callable[[str, Sequence[Candidate]], Candidate]
"""Picks one of a problem's candidates, given its key."""


def cheapest(key: str, candidates: Sequence[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.cost)


@dataclass(frozen=True)
class Solver:
    """Solves the problems of one build, and keeps its choices for the file."""

    settings: Settings
    choose: Choose = cheapest
    choices: list[KernelChoice] = field(default_factory=list)

    def __call__(self, problem: Problem) -> Sequence[Tensor]:
        families = (family for kind, family in FAMILIES if kind is type(problem))
        candidates = [each for family in families for each in family(problem, self.settings)]
        key = problem.key + (" plain" if self.settings.options.plain_arithmetic else "")
        chosen = self.choose(key, candidates)
        self.choices.append(KernelChoice(key, str(chosen.choice)))
        made = chosen.lower()
        return [made] if isinstance(made, Tensor) else made

    def with_plain_arithmetic(self) -> "Solver":
        options = self.settings.options.model_copy(update={"plain_arithmetic": True})
        return replace(self, settings=replace(self.settings, options=options))
