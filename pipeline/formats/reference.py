"""What verification needs from the framework that a source model belongs to."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, Any]

TOLERANCES = {
    "fp32": 2e-4,
    "bf16x3": 2e-3,
    "fp16": 1e-2,
    "quantized": 3e-2,
    "bf16": 6e-2,
    "int8": 1.5e-1,
}
"""By the source's arithmetic and by the precision asked for; the larger one holds."""


NARROW_ARITHMETIC = {"bfloat16": "bf16", "float16": "fp16"}


def coarsest(kinds: Iterable[str]) -> str:
    return max(kinds, key=TOLERANCES.__getitem__, default="fp32")


class ReferenceFailure(Exception):
    """The framework cannot load the model, or cannot run it in this way on these inputs."""


class OutsideDomain(Exception):
    """On these inputs the model's result is undefined, so implementations need not agree."""


class Column(NamedTuple):
    input: str
    position: int | None = None  # Along the last axis, or None for every element.


@dataclass
class Survey:
    """What a source says about the inputs that are worth trying, and about its outputs."""

    arithmetic: Mapping[str, str] = field(default_factory=dict)
    """For each output, the coarsest upstream of it: a key of `TOLERANCES`."""
    index_limits: Mapping[str, int] = field(default_factory=dict)
    """For each input that indexes a table, the table's length."""
    steering: Collection[str] = ()
    """Inputs that may set a size or a loop's length, where wild values could exhaust memory."""
    categories: dict[Column, list[Any]] = field(default_factory=dict)
    """The values that an encoder lists. It may refuse any other."""
    thresholds: dict[Column, list[float]] = field(default_factory=dict)
    """The constants that an input is compared with."""
    ignored: list[Column] = field(default_factory=list)
    """Features to which some columns of a matrix product give no weight."""
    divisors: list[float] = field(default_factory=list)
    """Constants whose quotients are then rounded or compared."""
    resized_to: list[int] = field(default_factory=list)
    """The sizes to which it resizes by taking the nearest pixel."""
    codes: Collection[str] = ()
    """Outputs whose integers are quantized numbers."""
    scores: Collection[str] = ()
    """Outputs of attention scores, where a masked one is -inf or the type's lowest number."""


@dataclass(frozen=True)
class Noise:
    """A small relative change of each value. A negative size undoes the positive one."""

    size: float
    seed: int

    def __call__(self, array: NDArray[np.floating]) -> NDArray[np.floating]:
        signs = np.random.default_rng(self.seed).integers(0, 2, array.shape, np.int8) * 2 - 1
        return np.asarray(array * (1 + np.float32(self.size) * signs), array.dtype)


class Reference(ABC):
    """The source model in its own framework."""

    survey: Survey

    @abstractmethod
    def run(self, feeds: Arrays) -> Arrays:
        """Run with the framework's optimisations off. The outputs keep the model's order."""

    @abstractmethod
    def run_differently(self, feeds: Arrays, weights: Noise | None) -> Arrays:
        """Run with noise on the weights, or else with the framework's optimisations on."""

    def run_exactly(self, feeds: Arrays) -> Arrays:
        """Run in float64."""
        raise ReferenceFailure("the framework runs a model in its own types only")

    def run_rounded(self, feeds: Arrays, noise: Noise, checked: bool) -> Arrays:
        """Run with noise for each rounding. If `checked`, it may raise `OutsideDomain`."""
        raise ReferenceFailure("the framework runs a model as a whole only")
