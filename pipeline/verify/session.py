"""Choosing the inputs to compare on: the user's rows, noise at two shapes, and hard inputs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from graphkiln.pipeline.formats.reference import Arrays, OutsideDomain, ReferenceFailure
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.boundary import Counterpart
from graphkiln.pipeline.verify.hard_inputs import HardInputs, sizes_with_ties
from graphkiln.pipeline.verify.judge import Case, Doubt, Judge, Match, Nondeterministic, Unsteady
from graphkiln.pipeline.verify.samples import Batch, Samples
from graphkiln.pipeline.verify.verdict import Tally
from graphkiln.runtime.description import Gear
from graphkiln.runtime.signature import is_loose

_SHAPES_PER_GEAR = 2
_MOST_DOUBTS = 16  # Half of all inputs may raise one.
_MOST_UNSTEADY_CASES = 6  # Each costs several runs of the reference.
_FEW_ELEMENTS = 1 << 10


class _Ordinary(NamedTuple):
    """Inputs on which the model matched, and from which hard ones can be made."""

    sizes: inputs.Sizes
    feeds: Arrays
    given: set[str]
    expected: Arrays


class Session:
    """`is_narrow` says that the build has errors of its own, whose size depends on the inputs."""

    def __init__(
        self, judge: Judge, reference: Counterpart, samples: Samples, is_narrow: bool, effort: float
    ) -> None:
        self.tally = Tally()
        self._judge = judge
        self._reference = reference
        self._samples = samples
        self._is_narrow = is_narrow
        self._hard = HardInputs(reference.survey, effort)
        # Of the present gear:
        self._failures: list[ReferenceFailure] = []
        self._unsteady: list[Unsteady] = []
        self._ordinary: _Ordinary | None = None

    def check(self, gears: Sequence[Gear]) -> list[str]:
        """Compare every gear. Return the reasons for what could not be compared."""
        reasons, strict = [], [gear for gear in gears if not is_loose(gear)]
        for gear in gears:
            self._failures, self._unsteady, self._ordinary = [], [], None
            if is_loose(gear) and not next(self._samples.batches(gear), None):
                self._check_loose_gear(gear)
                continue
            reasons.append(self._check_gear(gear))
            is_extreme = gear is strict[0] or gear is strict[-1]
            if self._ordinary and is_extreme and not self._is_narrow:
                self._check_hard_inputs(gear, self._ordinary)
        self._judge.expect_few_changes(self.tally.shares)
        return list(filter(None, reasons))

    def _check_gear(self, gear: Gear) -> str:
        compared = False
        data: Arrays = {}  # The first batch.
        for batch in self._samples.batches(gear):
            data = data or batch.arrays
            unsteady, failures = len(self._unsteady), len(self._failures)
            if self._check_batch(gear, batch):
                compared = True
            elif len(self._unsteady) > unsteady:
                self.tally.add_rows(batch.rows, unsteady=batch.rows or (0,))
            else:
                return f"the data does not suit the source. {self._failures[failures]}"
        if self._samples and self._is_narrow:  # The data decides.
            compared = compared if data else self._runs(gear)
        elif compared:
            self._check_generated(gear, data, _SHAPES_PER_GEAR - 1)
        else:
            compared = any(
                self._check_generated(gear, kept, _SHAPES_PER_GEAR)
                for kept in ([data, {}] if data else [{}])
            )
        if compared:
            return ""
        return f"{(self._unsteady or self._failures)[0]}; try it with other data"

    def _check_batch(self, gear: Gear, batch: Batch) -> bool:
        """Compare on some rows of the data, at the first sizes for the other inputs that suit."""
        unsteady = len(self._unsteady)
        for sizes in inputs.sizes_for(gear, batch.arrays):
            if self._check_shape(gear, sizes, batch.arrays, batch):
                return True
            if len(self._unsteady) > unsteady:
                break
        return False

    def _check_generated(self, gear: Gear, data: Arrays, shapes: int) -> bool:
        """Compare at some shapes other than the data's, keeping those of its arrays that fit."""
        taken = next(inputs.sizes_for(gear, data)) if data else None
        compared, most_unsteady = 0, len(self._unsteady) + _MOST_UNSTEADY_CASES
        for sizes in (sizes for sizes in inputs.guess_sizes(gear) if sizes != taken):
            compared += self._check_shape(gear, sizes, data)
            if compared == shapes or len(self._unsteady) >= most_unsteady:
                break
        return compared > 0

    def _check_shape(
        self, gear: Gear, sizes: inputs.Sizes, data: Arrays, batch: Batch | None = None
    ) -> bool:
        """Compare at one shape, with further values until the outputs tell something."""
        compared = False
        for style in inputs.STYLES:
            make = partial(self._reference.make_feeds, gear, sizes, style, data)
            feeds = make(0)
            given = {name for name in feeds if feeds[name] is data.get(name)}
            is_whole = given == feeds.keys()
            try:
                match = self._compare(feeds, _case_of(batch, is_whole), make)
            except ReferenceFailure as failure:
                self._failures.append(failure)
            except Unsteady as unsteady:
                self._unsteady.append(unsteady)
            else:
                compared = True
                self._record(match, _Ordinary(sizes, feeds, given, match.expected), batch)
                if match.telling:
                    break
            if is_whole:
                break  # Nothing was generated, so another style changes nothing.
        return compared

    def _compare(self, feeds: Arrays, case: Case, remake: Callable[[int], Arrays]) -> Match:
        """Settle a doubt on other values of the same kind."""
        doubts = []
        for seed in range(1, _MOST_DOUBTS + 1):
            try:
                return self._judge.compare(feeds, case)
            except Doubt as doubt:
                doubts.append(doubt)
                feeds = remake(seed)
        raise doubts[0].mismatch

    def _record(self, match: Match, case: _Ordinary, batch: Batch | None) -> None:
        self.tally.add_error(inputs.describe(case.feeds), match.error, match.by_exact)
        self.tally.shares.add(match.changes)
        self.tally.by_max |= match.by_max
        is_whole = case.given == case.feeds.keys()
        if batch:
            self.tally.add_rows(batch.rows, match.unsteady_rows, completed=not is_whole)
        else:
            self.tally.generated += 1
        last = self._ordinary.feeds if self._ordinary else {}
        if not is_whole and sum(getattr(x, "size", 1) for x in last.values()) < _FEW_ELEMENTS:
            self._ordinary = case

    def _runs(self, gear: Gear) -> bool:
        """Check that a gear which the data does not fit takes what its source does."""
        for sizes in inputs.guess_sizes(gear):
            for style in inputs.STYLES:
                feeds = self._reference.make_feeds(gear, sizes, style, {})
                try:
                    self._judge.run(feeds, Case(), self._reference.run(feeds))
                except (ReferenceFailure, Unsteady) as failure:
                    self._failures.append(ReferenceFailure(failure))
                else:
                    self.tally.gears_only_run += 1
                    return True
        return False

    def _check_hard_inputs(self, gear: Gear, ordinary: _Ordinary) -> None:
        harden = partial(replace, is_hard=True, ordinary=ordinary.expected)
        for feeds, case in self._hard.cases(ordinary.feeds, ordinary.given):
            self._try(feeds, harden(case))
        data = {name: ordinary.feeds[name] for name in ordinary.given}
        for sizes in sizes_with_ties(gear, ordinary.sizes, self._reference.survey):
            feeds = self._reference.make_feeds(gear, sizes, "noise", data)
            origin = "generated inputs of a size that puts a resized pixel between two"
            self._try(feeds, harden(Case(origin)))

    def _check_loose_gear(self, gear: Gear) -> None:
        """Its source may well take no sizes that differ under one name."""
        for sizes in inputs.loose_sizes(gear) if not self._is_narrow else ():
            if self._try(self._reference.make_feeds(gear, sizes, "noise", {}), Case(is_hard=True)):
                return

    def _try(self, feeds: Arrays, case: Case) -> bool:
        """Compare on hard inputs, and say whether they told anything."""
        with suppress(ReferenceFailure, OutsideDomain, Unsteady, Nondeterministic):
            self._judge.compare(feeds, case)
            self.tally.hard += 1
            return True
        return False


def _case_of(batch: Batch | None, is_whole: bool) -> Case:
    if batch is None:
        return Case()
    origin = "the data" if is_whole else "the data, with generated values for its other inputs"
    return Case(origin, is_data=True, rows=batch.rows)
