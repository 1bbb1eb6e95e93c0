"""The table of kernel families, and the one place that chooses among their candidates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from graphkiln.pipeline.codegen.ir import Problem, Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import Candidate, Family, Settings, always
from graphkiln.pipeline.engines.cpu.kernels.determinant.call import determinant
from graphkiln.pipeline.ops.determinant import Determinant
from graphkiln.runtime.description import KernelChoice

# Of candidates that cost the same, the earlier row's wins.
FAMILIES: list[tuple[type[Problem], Family]] = [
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
