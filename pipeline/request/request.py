"""One model to build, and all that is asked of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from graphkiln.pipeline.bank import FOLDER_OPTIONS
from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.pipeline.fingerprint import cache_key
from graphkiln.pipeline.request.baseline import Baseline
from graphkiln.pipeline.request.metrics import Metric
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
    metric: Metric = "max"  # What the tolerance is measured in.
    measure: bool = False
    baseline: Baseline | None = None  # What its model is compared with. It changes no byte.
    # The kind of CPU that times it. Empty if none at hand runs the target.
    cpu: str = field(default_factory=cpu_kind)
    bank: Key | None = None  # A snapshot of what tuning has found for its target.
    extra: str = ""  # The one that converts its source, if that has still to be converted.

    @property
    def cache_key(self) -> Key:
        """Where its artefact is remembered, so that one look-up stands for all that builds it."""
        searched_on = (self.data, self.is_fitted) if self.needs_search or self.is_tuned else None
        timed_on = self.cpu if self.is_timed else None
        parts = self.source, self.options, self.tolerance, self.metric, searched_on, timed_on
        return cache_key("artefact", *parts, self.bank)

    @property
    def identity(self) -> Key:
        """What stands for `cache_key` on a farm, where the kind of CPU is not known in advance."""
        if self.is_timed:
            return cache_key("identity", replace(self, cpu="").cache_key)
        return self.cache_key

    @property
    def as_argument(self) -> dict[str, Any]:
        """What a trial is given of it, as JSON. `Request(**argument)` builds the same artefact."""
        unread = ("verify", "measure", "baseline", "mode", "cpu", "bank")
        return {name: value for name, value in vars(self).items() if name not in unread}

    @property
    def is_timed(self) -> bool:
        """Whether its artefact depends on timed trials, and so on the kind of CPU."""
        return self.is_tuned or (self.options.get("precision") == "auto" and self.needs_search)

    @property
    def is_tuned(self) -> bool:
        return bool(self.options.get("tune") and self.options.get("search", True))

    @property
    def reads_data(self) -> bool:
        return self.verify or self.measure or self.needs_search or self.is_tuned

    @property
    def untuned(self) -> "Request":
        """The same, as if there were neither tuning nor a bank."""
        dropped = ("tune", "tune_scope", *FOLDER_OPTIONS.values())
        options = {name: value for name, value in self.options.items() if name not in dropped}
        return replace(self, options=options, bank=None)

    @property
    def needs_search(self) -> bool:
        """Whether its precision is calibrated, or fitted to a tolerance."""
        calibrated = self.options.get("calibrate") or self.options.get("calibration")
        return bool(self.options.get("search", True) and (calibrated or self.is_fitted))

    @property
    def is_fitted(self) -> bool:
        """Whether nodes are kept wide to meet its tolerance, or to pass verification's own."""
        precision = self.options.get("precision", "fp32")
        is_judged = self.verify or self.tolerance is not None
        return precision == "auto" or (precision != "fp32" and is_judged)


Findings = dict[str, Any]
"""What a stage has learnt by running a model, as JSON."""

RunUntil = Callable[[str, Request, Store], Key]
"""`stages.run_until`, which is handed to the stages that build variants of their own."""
