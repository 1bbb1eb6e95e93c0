"""One model to build, and all that is asked of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from graphkiln.pipeline.fingerprint import cache_key
from graphkiln.runtime.atomic import PUBLIC
from graphkiln.store import Key, Store


@dataclass(frozen=True)
class Request:
    source: Key
    options: Mapping[str, Any] = field(default_factory=dict)  # With the target resolved.
    data: Key | None = None
    tolerance: float | None = None
    verify: bool = True
    mode: int = PUBLIC  # The widest permissions that its results may have. It changes no byte.

    @property
    def cache_key(self) -> Key:
        """Where its artefact is remembered, so that one look-up stands for all that builds it."""
        searched_on = self.data if self.needs_search else None
        return cache_key("artefact", self.source, self.options, self.tolerance, searched_on)

    @property
    def needs_search(self) -> bool:
        """Whether its precision is calibrated, or fitted to its tolerance."""
        narrow = self.options.get("precision", "fp32") != "fp32"
        calibrated = self.options.get("calibrate") or self.options.get("calibration")
        return bool(calibrated) or (narrow and self.tolerance is not None)


Findings = dict[str, Any]
"""What a stage has learnt by running a model, as JSON."""

RunUntil = Callable[[str, Request, Store], Key]
"""`stages.run_until`, which is handed to the stages that build variants of their own."""
