"""The reference of a converted source: the original, so that a faulty conversion fails too."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from graphkiln.pipeline.formats.original import Original, gist
from graphkiln.pipeline.formats.reference import Arrays, Noise, Reference, ReferenceFailure
from graphkiln.runtime.errors import ModelError


class OriginalReference(Reference):
    """The conversion only shows how far rounding moves a result. It never gives the result."""

    def __init__(
        self,
        framework: str,
        load: Callable[[], Original],
        converted: Reference,
        outputs: Sequence[str],
    ) -> None:
        self.survey = converted.survey
        self._framework, self._load = framework, load
        self._converted, self._outputs = converted, outputs

    def run(self, feeds: Arrays) -> Arrays:
        original = self._original
        try:
            results = original.run(feeds, threads=1)
        except Exception as error:  # A framework's errors share no base class.
            raise ReferenceFailure(f"{self._framework} cannot run it: {gist(error)}") from None
        return {name: results[name] for name in self._outputs}

    def run_differently(self, feeds: Arrays, weights: Noise | None) -> Arrays:
        return self._moved_like(self._converted.run_differently(feeds, weights), feeds)

    def run_rounded(self, feeds: Arrays, noise: Noise, checked: bool) -> Arrays:
        return self._moved_like(self._converted.run_rounded(feeds, noise, checked), feeds)

    @cached_property
    def _original(self) -> Original:
        """It is loaded late, since a search asks for the survey alone."""
        try:
            return self._load()
        except ModelError as error:
            raise ReferenceFailure(f"{error.message} {error.hint}".rstrip(".")) from None

    def _moved_like(self, disturbed: Arrays, feeds: Arrays) -> Arrays:
        calm = self._converted.run(feeds)
        return {name: _moved(x, calm[name], disturbed[name]) for name, x in self.run(feeds).items()}


def _moved(value: Any, start: Any, end: Any) -> Any:
    """Change a value as `start` has changed into `end`."""
    if not value.shape == start.shape == end.shape:
        return value if start.shape == end.shape else end
    with np.errstate(all="ignore"):
        moved = end if value.dtype.kind in "biuOSU" else value + (end - start)
        is_still = (start == end) | ((start != start) & (end != end))
        return np.where(is_still, value, moved).astype(value.dtype)
