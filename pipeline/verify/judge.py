"""One comparison of the built model with the reference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.formats.reference import TOLERANCES, Arrays, OutsideDomain, Reference
from graphkiln.pipeline.request.metrics import Metric
from graphkiln.pipeline.verify.appeal import Appeal, Check, comparable_tensors
from graphkiln.pipeline.verify.compare import Gauge, difference, gauge_rows, is_float, magnitudes
from graphkiln.pipeline.verify.inputs import describe_briefly
from graphkiln.pipeline.verify.metrics import Counts, Shares, Top1Gauge, count_changes, gauge_by
from graphkiln.pipeline.verify.padding import Padding
from graphkiln.runtime.errors import GraphKilnError, VerificationError

# With quantized activations, one rounding that falls the other way moves all that follows. On
# minilm-int8, ONNX Runtime differs from itself by up to 8e-2, and by over 3e-2 on 6 inputs of 16.
_LARGEST_CHANCE_ERROR = 0.15
_AFTER_A_REFUSAL = (
    "If the model never gets such inputs, rule out their sizes with --dim or --shape, or give your "
    "own values with --data. Otherwise leave that node to the source's runtime: "
    "--option pin.NODE=framework."
)


class Runnable(Protocol):
    def run(self, feeds: Arrays, /) -> Arrays: ...


class Mismatch(VerificationError):
    tolerance = 0.0
    usual = np.inf  # The tolerance for the arithmetic of the output at fault, if one is.
    feeds: Arrays | None = None  # The inputs that show it.


class Doubt(Exception):
    """A mismatch that may be chance. It stands unless the model matches on other inputs."""

    def __init__(self, mismatch: Mismatch) -> None:
        self.mismatch = mismatch


class Unsteady(Exception):
    """On these inputs the reference differs from itself as much as from the built model."""


class Nondeterministic(Exception):
    """The reference answers differently each time, so no inputs will do."""


@dataclass(frozen=True)
class Case:
    """Where a set of inputs comes from, which says how to judge it."""

    origin: str = "generated inputs"
    is_data: bool = False
    rows: Sequence[int] = ()  # The rows of the data along axis 0.
    is_hard: bool = False  # They can show a fault, but the model need not make sense of them.
    ordinary: Arrays = field(default_factory=dict)  # The outputs before they were made hard.
    is_local: bool = False  # Most elements are unchanged, and so must be what only they reach.


_GENERATED = Case()


@dataclass(frozen=True)
class Match:
    error: float
    expected: Arrays
    unsteady_rows: frozenset[int]  # Of the data. They are not in `error`.
    by_exact: bool  # Some error is from the float64 result, as the reference's was further off.
    changes: Counts  # For `top1`, which is judged once all rows are in. They are not in `error`.
    by_max: bool  # Another metric was asked for, but some floats have no vectors for it.

    @property
    def telling(self) -> bool:
        """False if an output held NaN or infinity, or if all were zero."""
        floats = [value for value in self.expected.values() if is_float(value) and value.size]
        return not floats or (_all_finite(self.expected) and any(x.any() for x in floats))


class Judge:
    """A metric other than `max` is for the data, or for generated inputs if there is no data."""

    def __init__(
        self,
        model: Runnable,
        reference: Reference,
        tolerances: Mapping[str, float],
        hint: str,
        metric: Metric = "max",
        has_data: bool = False,
    ) -> None:
        self._model = model
        self._reference = reference
        self._tolerances = tolerances  # By output.
        self._hint = hint  # For a mismatch.
        self._metric = metric
        self._has_data = has_data
        self._padding = Padding(reference.run)

    def compare(self, feeds: Arrays, case: Case = _GENERATED) -> Match:
        """Raise `VerificationError` if the model is wrong on these inputs."""
        expected = self._reference.run(feeds)
        if case.is_hard and _all_finite(case.ordinary) and not _all_finite(expected):
            raise OutsideDomain("the source gives infinity or NaN")
        got = self.run(feeds, case, expected)
        checks = list(self._checks(got, expected, feeds, case))
        if wrong := [check for check in checks if check.wrong.any()]:
            self._expect_repeatable(feeds, expected)
            self._expect_excuses(wrong, feeds, case)
        match = _match(checks, expected, case)
        if self._metric == "max":
            return match
        if not self._is_by_metric(case):
            return replace(match, error=0.0)
        plain = (check.gauge for check in checks if type(check.gauge) is Gauge)
        return replace(match, by_max=any(is_float(g.expected) and g.expected.size for g in plain))

    def expect_few_changes(self, shares: Shares) -> None:
        """Raise `VerificationError` if `top1`, over all that was compared, is too large."""
        for name, (changed, positions) in shares.totals().items():
            if (share := shares.by_output()[name]) > self._tolerances[name]:
                detail = (
                    f"Output {name!r} has another largest element at {changed} of {positions} "
                    f"positions, or {share:.2g}. The tolerance is {self._tolerances[name]:g}."
                )
                raise self._mismatch(detail, {}, "")

    def run(self, feeds: Arrays, case: Case, expected: Arrays) -> Arrays:
        """Run the built model, which must take what its source took and give the same outputs."""
        try:
            got = self._model.run(feeds)
        except GraphKilnError as error:
            if case.is_hard:  # A refusal misleads nobody, and the source may be the lax one.
                raise OutsideDomain(error.message) from None
            self._expect_repeatable(feeds, expected)
            detail = f"It refuses what its source takes: {error.message}"
            raise self._mismatch(detail, feeds, case.origin, _AFTER_A_REFUSAL) from None
        if list(got) != list(expected):
            detail = f"Its outputs are {list(got)}, not {list(expected)}."
            raise self._mismatch(detail, feeds, case.origin)
        return got

    def _checks(self, got: Arrays, expected: Arrays, feeds: Arrays, case: Case) -> Iterator[Check]:
        real = self._padding.real_positions(feeds, expected)
        ours, theirs, ordinary = (
            comparable_tensors(outputs, self._reference.survey.scores)
            for outputs in (got, expected, case.ordinary)
        )
        for key, tensor in theirs.items():
            gauge = gauge_rows(tensor, len(case.rows), real.get(key[0]))
            if self._is_by_metric(case):
                gauge = gauge_by(self._metric, gauge, len(case.rows), is_output=not key[1])
            tolerance, gauges = self._tolerance(key[0], gauge, case), [gauge]
            if key in ordinary:
                gauges = _hard_gauges(gauge, ordinary[key], case.is_local)
            yield from (Check(key, gauge, ours.get(key), tolerance) for gauge in gauges)

    def _is_by_metric(self, case: Case) -> bool:
        return not case.is_hard and (case.is_data or not self._has_data)

    def _tolerance(self, output: str, gauge: Gauge, case: Case) -> float:
        """The user's tolerance is in the user's metric, and for inputs such as the user's."""
        asked, kind = self._tolerances[output], self._reference.survey.arithmetic[output]
        if isinstance(gauge, Top1Gauge):
            return 1  # One row can break it only with a NaN, or with another shape.
        if type(gauge) is not Gauge or (self._metric == "max" and not case.is_hard):
            return asked
        applies = self._metric == "max" or self._is_by_metric(case)
        chance = _LARGEST_CHANCE_ERROR if case.is_hard and kind == "quantized" else 0
        return max(asked if applies else 0, TOLERANCES[kind], chance)

    def _expect_repeatable(self, feeds: Arrays, expected: Arrays) -> None:
        for _ in range(3):  # A few random bits may well come out the same once.
            again = self._reference.run(feeds)
            if any(difference(again[name], expected[name]).error > 0 for name in expected):
                raise Nondeterministic

    def _expect_excuses(self, wrong: Sequence[Check], feeds: Arrays, case: Case) -> None:
        groups: dict[str, list[Check]] = {}
        for check in wrong:
            groups.setdefault(self._reference.survey.arithmetic[check.output], []).append(check)
        doubts = []
        for kind, group in groups.items():
            is_chance = kind == "quantized" and all(
                check.tolerance >= TOLERANCES[kind] and check.errors.max() <= _LARGEST_CHANCE_ERROR
                for check in group
            )
            if is_chance and not (case.is_data or case.is_hard):
                doubts.append(Doubt(self._off(group, feeds, case)))
                continue
            Appeal(self._reference, feeds, kind, case.is_hard).hear(group)
            if any(check.wrong.any() for check in group):
                raise self._off(group, feeds, case)
        if doubts:
            raise doubts[0]

    def _off(self, checks: Sequence[Check], feeds: Arrays, case: Case) -> Mismatch:
        """Describe the worst of the rows that are wrong."""
        rows = ((check, int(row)) for check in checks for row in np.flatnonzero(check.wrong))
        check, row = max(rows, key=lambda pair: pair[0].errors[pair[1]])
        found = check.gauge.difference(check.got, row, case.rows)
        limit = f" The tolerance is {check.tolerance:g}." if found.error < np.inf else ""
        origin = case.origin
        if len(case.rows) == check.gauge.rows:
            origin = f"row {case.rows[row]} of {origin}"
        detail = f"Output {check.output!r}{check.key[1]} {found.detail}.{limit}"
        mismatch = self._mismatch(detail, feeds, origin)
        mismatch.tolerance = check.tolerance
        mismatch.usual = TOLERANCES[self._reference.survey.arithmetic[check.output]]
        return mismatch

    def _mismatch(self, detail: str, feeds: Arrays, origin: str, hint: str = "") -> Mismatch:
        inputs = f" on {origin} ({describe_briefly(feeds)})" if feeds else ""
        message = f"The model does not match its source{inputs}. {detail}"
        mismatch = Mismatch(message, hint or self._hint)
        mismatch.tolerance = max(self._tolerances.values(), default=0.0)
        mismatch.feeds = feeds
        return mismatch


def _hard_gauges(gauge: Gauge, ordinary: NDArray[Any], is_local: bool) -> list[Gauge]:
    """Terms may cancel on hard inputs, so no output counts as smaller than it ordinarily is.

    What an outlier does not reach is measured apart, or the outlier would hide its errors.
    """
    gauge = replace(gauge, least_scale=float(magnitudes(ordinary).max(initial=0)))
    if not (is_local and is_float(ordinary) and ordinary.shape == gauge.expected.shape):
        return [gauge]
    unreached = np.asarray(ordinary == gauge.expected)
    real = True if gauge.counted is None else gauge.counted
    return [replace(gauge, counted=part & real) for part in (unreached, ~unreached)]


def _match(checks: Sequence[Check], expected: Arrays, case: Case) -> Match:
    unsteady_rows: set[int] = set()
    for check in checks:
        if check.unsteady.all():
            raise Unsteady(
                f"the source's output {check.output!r} is too sensitive to rounding to compare"
            )
        unsteady_rows.update(case.rows[int(row)] for row in np.flatnonzero(check.unsteady))
    by_row = [check for check in checks if not isinstance(check.gauge, Top1Gauge)]
    error = max((float(check.errors[~check.unsteady].max()) for check in by_row), default=0.0)
    changes = {
        row: count
        for check in checks
        for row, count in count_changes(check.key, check.gauge, check.got, case.rows).items()
    }
    by_exact = any(check.by_exact for check in checks)
    return Match(error, expected, frozenset(unsteady_rows), by_exact, changes, by_max=False)


def _all_finite(outputs: Arrays) -> bool:
    return all(np.isfinite(value).all() for value in outputs.values() if is_float(value))
