"""What verification needs from the framework that a source model belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.formats import FRONTENDS
from graphkiln.pipeline.formats.sources import Source
from graphkiln.pipeline.formats.survey import Survey
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.verify.data import Arrays
from graphkiln.store import Store


class ReferenceFailure(Exception):
    """The framework cannot load the model, or cannot run it in this way on these inputs."""


class OutsideDomain(Exception):
    """On these inputs the model's result is undefined, so implementations need not agree."""


@dataclass(frozen=True)
class Noise:
    """A small relative change of each value. A negative size undoes the positive one."""

    size: float
    seed: int

    def __call__(self, array: NDArray[np.floating]) -> NDArray[np.floating]:
        signs = np.random.default_rng(self.seed).integers(0, 2, array.shape, np.int8) * 2 - 1
        return np.asarray(array * (1 + np.float32(self.size) * signs), array.dtype)


class Reference(Protocol):
    """The source model in its own framework. It is made from (Source, Options, Store)."""

    index_limits: Mapping[str, int]
    """For each input that indexes a table, the table's length."""

    @property
    def survey(self) -> Survey: ...

    @property
    def arithmetic(self) -> Mapping[str, str]:
        """For each output, the coarsest upstream of it: a key of `compare.TOLERANCES`."""

    def run(self, feeds: Arrays) -> Arrays:
        """Run with the framework's optimisations off. The outputs keep the model's order."""

    def run_differently(self, feeds: Arrays, weights: Noise | None) -> Arrays:
        """Run with noise on the weights, or else with the framework's optimisations on."""

    def run_exactly(self, feeds: Arrays) -> Arrays:
        """Run in float64."""

    def run_rounded(self, feeds: Arrays, noise: Noise, checked: bool) -> Arrays:
        """Run with noise for each rounding. If `checked`, it may raise `OutsideDomain`."""


def open_reference(source: Source, options: Options, store: Store) -> Reference:
    reference: Reference = resolve_name(FRONTENDS[source.format].open_reference)(
        source, options, store
    )
    return reference
