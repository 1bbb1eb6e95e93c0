"""How a kernel family offers to solve a problem. It chooses nothing: `chooser.py` does."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from functools import partial, wraps
from typing import Any

from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.request.options import Options

# The costs of candidates that have a rule of thumb and no estimate.
PREFERRED, USUAL, AVOIDED = 0.0, 1.0, math.inf


@dataclass(frozen=True)
class Settings:
    """What kernels are chosen by. Shapes must not depend on it: only the build knows it."""

    target: Target
    options: Options


@dataclass(frozen=True)
class Choice:
    """A method and its parameters. They tell it from the problem's other candidates."""

    name: str
    parameters: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, name: str, **parameters: int) -> "Choice":
        return cls(name, tuple(parameters.items()))

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{name}={value}" for name, value in self.parameters)])


class Accuracy(Enum):
    """It decides whether tuning may put a method in place of the cost model's."""

    PLAIN = auto()  # No other method for its problem rounds less.
    GUARDED = auto()  # It keeps fp32's promise but may round more, or state a problem that may.
    NARROW = auto()  # It rounds its operands, so only the cost model chooses it.


@dataclass(frozen=True)
class Candidate:
    """One way to solve a problem. It must be right, however slow, since it can be forced."""

    choice: Choice
    lower: Callable[[], Tensor | Sequence[Tensor]]  # Packs the weights and makes the call.
    cost: float = USUAL  # Its estimated time, over that of the problem's usual method.
    _: KW_ONLY
    accuracy: Accuracy


def favour(pays: bool) -> float:
    """Turn a rule of thumb into a cost."""
    return PREFERRED if pays else AVOIDED


Tuning = dict[str, int]
"""Members of a kernel's arguments that change only how it goes about its work."""


def tuned(
    name: str,
    lower: Callable[[Tuning], Tensor],
    tunings: Iterable[Tuning],
    cost: float = USUAL,
    *,
    accuracy: Accuracy,
) -> Iterator[Candidate]:
    """Yield a method as the kernel would run it, and then its variants, for a tuner to time."""
    for tuning in ({}, *tunings):
        yield Candidate(Choice.of(name, **tuning), partial(lower, tuning), cost, accuracy=accuracy)


def blockings(axis: str, sizes: Iterable[int], extent: int) -> list[Tuning]:
    """Return tunings of `kiln_blocking`. Sizes that hold the whole extent are all alike."""
    return [{f"blocking.{axis}": size} for size in sizes if size < extent]


Family = Callable[[Any, Settings], Iterable[Candidate]]


def always(lower: Callable[[Any, Settings], Tensor | Sequence[Tensor]]) -> Family:
    """Make a family of a kernel that takes every problem of its kind, in one way."""
    choice = Choice(lower.__name__)
    return wraps(lower)(
        lambda *given: [Candidate(choice, partial(lower, *given), accuracy=Accuracy.PLAIN)]
    )
