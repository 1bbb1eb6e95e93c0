"""The inputs that a search measures on, and the error there, as verification will judge it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from graphkiln.pipeline.formats.reference import Arrays, ReferenceFailure, Survey
from graphkiln.pipeline.formats.sources import load_source
from graphkiln.pipeline.formats.table import find_format, read_signature
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.request.metrics import Metric
from graphkiln.pipeline.request.request import Request
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.boundary import Boundary
from graphkiln.pipeline.verify.compare import gauge_rows, tensors_of
from graphkiln.pipeline.verify.data import decode_arrays
from graphkiln.pipeline.verify.metrics import Shares, Top1Gauge, count_changes, gauge_by
from graphkiln.pipeline.verify.padding import Padding
from graphkiln.pipeline.verify.samples import Samples
from graphkiln.runtime.description import Gear
from graphkiln.runtime.errors import BuildError, InputError, RequestError
from graphkiln.runtime.signature import is_loose
from graphkiln.store import Store

Run = Callable[[Arrays], Arrays]

_GENERATED_SHAPES = 2  # For each gear, as in verification.


class Part(NamedTuple):
    """Some rows of the data. With no rows it is all of the data, as it comes."""

    inputs: Sequence[str] = ()  # Those whose axis 0 counts rows.
    rows: Sequence[int] = ()

    def read(self, request: Request, store: Store) -> Arrays:
        data = decode_arrays(store.get(request.data)) if request.data else {}
        return data | {name: data[name][list(self.rows)] for name in self.inputs if self.rows}


class Case(NamedTuple):
    feeds: Arrays
    rows: Sequence[int]  # Of the data that was given.


class Cases:
    """Feeds the data to a model in fp32, and generates the inputs that it lacks."""

    def __init__(self, request: Request, gears: Sequence[Gear], run: Run, store: Store) -> None:
        self._request, self._gears, self._run, self._store = request, gears, run, store
        self._padding = Padding(run)

    def of(self, data: Arrays, by_row: bool, every_size: bool = False) -> Iterator[Case]:
        """Yield each row for each gear: once, or in every size of batch that verification takes.

        `by_row` says that axis 0 counts samples.
        """
        samples = Samples(data, self._gears, calibrated=by_row)
        for gear in self._gears:
            seen: set[int] = set()
            for batch in samples.batches(gear):
                if every_size or not (batch.rows and seen.issuperset(batch.rows)):
                    seen.update(batch.rows)
                    yield Case(self._completed(gear, batch.arrays, 1)[0], batch.rows)
            if not (samples or is_loose(gear)):
                yield from (Case(f, ()) for f in self._completed(gear, {}, _GENERATED_SHAPES))

    def run(self, feeds: Arrays) -> Arrays:
        try:
            return self._run(feeds)
        except InputError as refusal:
            raise _refused(refusal) from None

    def compare(self, case: Case, runs: Sequence[Run], scores: Sequence["Score"]) -> None:
        """Add to each score the error of its run on this case."""
        exact = self.run(case.feeds)
        real, rows = self._padding.real_positions(case.feeds, exact), len(case.rows)
        if not scores:
            return
        gauges = {
            key: gauge_by(scores[0].metric, gauge_rows(x, rows, real.get(key[0])), rows, not key[1])
            for key, x in tensors_of(exact).items()
        }
        for run, score in zip(runs, scores, strict=True):
            try:
                got = tensors_of(run(case.feeds))
            except InputError:  # Rounding has led it to an index or a size that it refuses.
                got = {}
            for key, gauge in gauges.items():
                errors = gauge.row_errors(got.get(key))
                score.shares.add(count_changes(key, gauge, got.get(key), case.rows))
                if not isinstance(gauge, Top1Gauge) or errors.max() == math.inf:
                    score.add(float(errors.max()), case.rows[int(errors.argmax())] if rows else 0)

    def _completed(self, gear: Gear, data: Arrays, shapes: int) -> list[Arrays]:
        """Generate what the data lacks, at the first few shapes that the model takes."""
        if data and all(port.name in data or port.default for port in gear.inputs):
            return [data]
        found, refusals = [], []
        for sizes in inputs.sizes_for(gear, data):
            feeds = self._boundary.make_feeds(gear, sizes, "noise", data)
            try:
                self._run(feeds)
            except InputError as refusal:
                refusals.append(refusal)
            else:
                found.append(feeds)
                if len(found) == shapes:
                    break
        if found:
            return found
        if data:
            raise _refused(refusals[0])
        raise BuildError("No inputs were found to tune the precision on.", "Give --data.")

    @cached_property
    def _boundary(self) -> Boundary:
        store, options = self._store, parse_options(self._request.options)
        source = load_source(self._request.source, store)
        try:
            survey = find_format(source.format).open_reference(source, store, options).survey
        except ReferenceFailure:
            survey = Survey()
        return Boundary(read_signature(source, store, options), options, survey)


@dataclass
class Score:
    """The error of one plan on the cases so far."""

    metric: Metric
    worst: float = 0.0  # Of what is judged row by row, which is all but `top1`.
    worst_row: int = 0
    shares: Shares = field(default_factory=Shares)

    def add(self, error: float, row: int) -> None:
        if error > self.worst:
            self.worst, self.worst_row = error, row

    def as_json(self) -> dict[str, Any]:
        return {"worst": self.worst, "worst_row": self.worst_row, "changes": self.shares.totals()}


def total_error(scores: Sequence[dict[str, Any]]) -> float:
    """Return the error over several parts of the data, from each one's `Score.as_json`."""
    shares = Shares()
    for number, score in enumerate(scores):
        shares.add({(name, number): (a, b) for name, (a, b) in score["changes"].items()})
    return max([*(float(score["worst"]) for score in scores), *shares.by_output().values()])


def _refused(refusal: InputError) -> RequestError:
    return RequestError(
        f"The model refuses the data. {refusal.message}",
        "Give --data that the source runs on, for all of its inputs.",
    )
