"""What verification found. A mismatch is no verdict: it raises `VerificationError`."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

from graphkiln.pipeline.request.metrics import Metric
from graphkiln.pipeline.request.request import Findings
from graphkiln.pipeline.verify.metrics import Shares


@dataclass(frozen=True)
class Verdict:
    verified: bool
    reason: str = ""  # Why the model could not be checked.
    error: float | None = None  # The largest of the outputs', in `metric`.
    tolerance: float | None = None  # The largest of the outputs'.
    cases: tuple[str, ...] = ()  # The input shapes that were compared.
    emulated: bool = False
    measured_on: str = ""  # Such as "16 rows of the data and 1 generated case".
    metric: Metric = "max"

    def findings(self) -> Findings:
        """Return it as `--json` shows it. The first six fields are those of a batch's job."""
        return {
            "verified": self.verified,
            "difference": self.error,
            "unverified": self.reason or None,
            "tolerance": self.tolerance,
            "metric": self.metric,
            "measured_on": self.measured_on or None,
            "cases": list(self.cases),
            "emulated": self.emulated,
        }

    @classmethod
    def of(cls, found: Findings) -> Self:
        reason, measured_on = found["unverified"] or "", found["measured_on"] or ""
        figures = found["difference"], found["tolerance"], tuple(found["cases"])
        return cls(
            found["verified"], reason, *figures, found["emulated"], measured_on, found["metric"]
        )

    def __str__(self) -> str:
        if not self.verified:
            return f"unverified: {self.reason}"
        where = " under qemu-user" if self.emulated else ""
        error = "error" if self.metric == "max" else f"{self.metric} error"
        figures = f"{error} {self.error:.1e}, tolerance {self.tolerance:g}"
        return f"verified on {self.measured_on}{where}: {figures}"


@dataclass
class Tally:
    """What has been compared so far. As text, it is a verdict's `measured_on`."""

    errors: dict[str, float] = field(default_factory=dict)  # By the shapes compared.
    shares: Shares = field(default_factory=Shares)
    by_max: bool = False  # Some output has no vectors for the metric that was asked for.
    generated: int = 0
    hard: int = 0
    gears_only_run: int = 0
    _rows: set[int] = field(default_factory=set)
    _unsteady_rows: set[int] = field(default_factory=set)
    _completed: bool = False
    _by_exact: bool = False

    @property
    def error(self) -> float | None:
        return max([*self.errors.values(), *self.shares.by_output().values()], default=None)

    def add_error(self, shapes: str, error: float, by_exact: bool) -> None:
        self.errors[shapes] = max(error, self.errors.get(shapes, 0))
        self._by_exact |= by_exact

    def add_rows(
        self, rows: Collection[int], unsteady: Collection[int], completed: bool = False
    ) -> None:
        """Data that has no rows counts as one."""
        self._rows.update(rows or [0])
        self._unsteady_rows.update(unsteady)
        self._completed |= completed

    def __str__(self) -> str:
        rows = _count(len(self._rows), "row")
        if unsteady := len(self._unsteady_rows):
            rows = f"{len(self._rows) - unsteady} of {rows}"
        parts = {
            f"{rows} of the data": self._rows,
            _count(self.generated, "generated case"): self.generated,
            _count(self.hard, "hard case"): self.hard,
        }
        remarks = {
            "inputs that the data lacks were generated": self._completed,
            f"{_count(unsteady, 'row')} too sensitive to rounding": unsteady,
            f"{_count(self.gears_only_run, 'gear')} without data only run": self.gears_only_run,
            "against float64 where the reference is off": self._by_exact,
            "by max where an output has no vectors": self.by_max,
        }
        *first, last = [text for text, holds in parts.items() if holds] or [""]
        listed = f"{', '.join(first)} and {last}" if first else last
        said = "; ".join(text for text, holds in remarks.items() if holds)
        return f"{listed} ({said})" if said else listed


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
