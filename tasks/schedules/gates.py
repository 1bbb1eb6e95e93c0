"""The gates that a schedule's run must pass to replace its channel's models.

A gate is a function that yields a sentence for each thing that it objects to. To add one, put it
in `GATES`, and give `manifest_schema.Gates` a field of the same name, whose value it then receives.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from graphkiln.pipeline.graph.dims import MAX_SIZE
from graphkiln.pipeline.request.baseline import Comparison
from graphkiln.runtime.container import read_description
from graphkiln.runtime.description import Gear, Port
from graphkiln.runtime.errors import ModelError
from graphkiln.runtime.text import one_line
from graphkiln.store import DamagedError, Store
from graphkiln.tasks.manifest import schema as manifest_schema
from graphkiln.tasks.records.jobs import Job
from graphkiln.tasks.schedules import baselines
from graphkiln.tasks.schedules.drift import NEGLIGIBLE_ERRORS, drift_of, slowdown_left
from graphkiln.tasks.units import show_bytes, show_figure

_MOST_FINDINGS_SHOWN = 3
_MOVED = "The channel moved during the run, so {} was not compared with it. Run it again."


class Change:
    """The jobs of a channel's release, and those of the run that would replace it."""

    def __init__(
        self, old: Sequence[Job], new: Sequence[Job], settings: Mapping[str, Any], store: Store
    ) -> None:
        """`settings` are a manifest's `gates`."""
        self.old, self.new, self.store = old, new, store
        self.settings = manifest_schema.Gates().model_dump() | dict(settings)
        self.old_models = {job.spec.model for job in old}
        self.new_models: dict[str, list[Job]] = defaultdict(list)
        for job in new:
            self.new_models[job.spec.model].append(job)

    def successions(self) -> Iterator[tuple[Job, Job]]:
        """Pair each old job with its model's most similar new one, if that model is still there."""
        labelled = {job.spec.label: job for job in self.new}
        for old in self.old:
            if jobs := self.new_models.get(old.spec.model):
                same = labelled.get(old.spec.label)
                yield old, same or max(jobs, key=lambda new: _likeness(old, new))

    def replacements(self) -> Iterator[tuple[Job, Job]]:
        """Pair each new job with the one that it is to be compared with, if their files differ."""
        before = baselines.predecessors(self.old, [job.spec for job in self.new])
        for new in self.new:
            if (old := before.get(new.spec.label)) and old.artefact != new.artefact:
                yield old, new


def lost_models(change: Change, _: object) -> Iterator[str]:
    for model in sorted(change.old_models - change.new_models.keys()):
        yield f"The model {model} is gone."


def lost_variants(change: Change, _: object) -> Iterator[str]:
    for old, new in change.successions():
        if old.spec.label != new.spec.label:
            yield f"{old.spec.label} is gone."
        elif _target(old) != _target(new):
            yield f"{old.spec.label} is now for {_target(new)}, and was for {_target(old)}."


def changed_signatures(change: Change, _: object) -> Iterator[str]:
    for old, new in change.successions():
        if old.artefact and new.artefact and old.artefact != new.artefact:
            try:
                before = _signatures(old.artefact, change.store)
            except (DamagedError, ModelError):
                yield f"The channel's {old.spec.label} cannot be read, so it cannot be compared."
                continue
            after = _signatures(new.artefact, change.store)
            if lost := [one for one in before if one not in after]:
                now = next((one for one in after if one not in before), None)
                yield f"{old.spec.label} was {lost[0]}, and is {now or 'that no longer'}."


def lost_verification(change: Change, _: object) -> Iterator[str]:
    for old, new in change.successions():
        if old.verified and not new.verified and _target(old) == _target(new):
            yield f"{new.spec.label} is no longer verified. {new.unverified}".strip()


def new_models(change: Change, _: object) -> Iterator[str]:
    for model in sorted(change.new_models.keys() - change.old_models) if change.old else ():
        yield f"The model {model} is new."


def unverified(change: Change, _: object) -> Iterator[str]:
    for job in change.new:
        if not job.verified:
            yield f"{job.spec.label} is not verified. {job.unverified}".strip()


def max_growth(change: Change, share: float) -> Iterator[str]:
    for old, new in change.successions():
        if old.size and new.size and new.size > old.size * (1 + share):
            yield f"{new.spec.label} grew from {show_bytes(old.size)} to {show_bytes(new.size)}."


def max_slowdown(change: Change, share: float) -> Iterator[str]:
    for old, new in change.replacements():
        found = new.comparison or Comparison()
        if new.spec.measure and _is_stale(old, new):
            yield _MOVED.format(new.spec.label)
        elif found.get("slowdown", 0) > slowdown_left(old, share):
            ours, theirs = show_figure(found["ms"], 2), show_figure(found["baseline_ms"], 2)
            yield (
                f"{new.spec.label} is {found['slowdown']:.0%} slower: it takes {ours} ms, and the "
                f"channel's {theirs} ms.{_behind(drift_of(old, 'time', share))}"
            )
        elif old.speed and new.spec.measure and not new.speed and "slowdown" not in found:
            yield f"{new.spec.label} is no longer timed, so it may be slower: {new.unmeasured}."


def max_error_growth(change: Change, share: float) -> Iterator[str]:
    for old, new in change.replacements():
        found, metric = new.comparison or Comparison(), new.spec.metric
        before, after = found.get("baseline_error", old.difference), new.difference or 0
        if not (old.verified and new.verified) or after <= NEGLIGIBLE_ERRORS[metric]:
            continue
        drift = drift_of(old, "error", share)
        if _is_stale(old, new):
            yield _MOVED.format(new.spec.label)
        elif "unjudged" not in found and after * drift > (before or 0) * (1 + share):
            yield (
                f"{new.spec.label} is less accurate: its {metric} error is {after:.2g}, and the "
                f"channel's {before or 0:.2g}.{_behind(drift)}"
            )


def uncompared(change: Change, _: object) -> Iterator[str]:
    return missing_comparisons(change, only_owed=True)


GATES: dict[str, Callable[[Change, Any], Iterator[str]]] = {
    gate.__name__: gate
    for gate in (
        lost_models,
        lost_variants,
        changed_signatures,
        lost_verification,
        new_models,
        unverified,
        max_growth,
        max_slowdown,
        max_error_growth,
        uncompared,
    )
}


def find_objections(change: Change) -> dict[str, str]:
    """Return the reason of each gate that holds the run."""
    active = {name: one for name, one in change.settings.items() if one not in (None, "allow")}
    reasons = {
        name: summarise(gate(change, active[name]))
        for name, gate in GATES.items()
        if name in active
    }
    return {name: reason for name, reason in reasons.items() if reason}


def summarise(findings: Iterable[str]) -> str:
    found = [*dict.fromkeys(findings)]
    shown, more = " ".join(found[:_MOST_FINDINGS_SHOWN]), len(found) - _MOST_FINDINGS_SHOWN
    return one_line(f"{shown} And {more} more." if more > 0 else shown)


def missing_comparisons(change: Change, only_owed: bool = False) -> Iterator[str]:
    """Say what was not compared. A comparison is *owed* if it should have been possible."""
    for what, gate, lacking in (
        ("speed", max_slowdown, _lacking_speed),
        ("error", max_error_growth, _lacking_error),
    ):
        by_reason = defaultdict(list)
        for old, new in change.replacements() if change.settings[gate.__name__] is not None else ():
            reason, is_possible = lacking(new)
            if reason and (not only_owed or (is_possible and _are_alike(old, new, change.store))):
                by_reason[reason].append(new.spec.label)
        for reason, (label, *more) in by_reason.items():
            subject = f"{label} and {len(more)} more" if more else label
            yield f"The {what} of {subject} was not compared with the channel's: {reason}."


def _lacking_speed(new: Job) -> tuple[str, bool]:
    """Return why there is no comparison, if there is none, and whether this farm could make one."""
    found = new.comparison or Comparison()
    unasked = "the run began without it" if new.spec.measure else "`measure` is off"
    return "" if "slowdown" in found else found.get("untimed", unasked), bool(new.speed)


def _lacking_error(new: Job) -> tuple[str, bool]:
    is_noticeable = (new.difference or 0) > NEGLIGIBLE_ERRORS[new.spec.metric]
    return new.comparison.get("unjudged", "") if is_noticeable and new.comparison else "", True


def _are_alike(old: Job, new: Job, store: Store) -> bool:
    """Unlike models may have no inputs in common, and `changed_signatures` decides on those."""
    assert old.artefact and new.artefact
    try:
        return {*_signatures(old.artefact, store)} <= {*_signatures(new.artefact, store)}
    except (DamagedError, ModelError):
        return True


def _behind(drift: float) -> str:
    return f" That is already {drift - 1:.0%} more than its best release's." if drift > 1 else ""


def _is_stale(old: Job, new: Job) -> bool:
    """Whether the channel had another model, or none, when the job was given its baseline."""
    return not new.spec.baseline or new.spec.baseline["artefact"] != old.artefact


def _target(job: Job) -> str:
    return baselines.target_of(job.spec)


def _likeness(old: Job, new: Job) -> tuple[bool, ...]:
    same_precision = old.spec.precision == new.spec.precision
    return old.spec.profile == new.spec.profile, _target(old) == _target(new), same_precision


def _signatures(artefact: str, store: Store) -> list[str]:
    """Describe each gear as a caller sees it, to whom a free dimension's name means nothing."""

    def show(port: Port, gear: Gear) -> str:
        ranges = {
            one.name: f"{one.low}..{one.high}"
            for one in gear.dimensions
            if port in gear.inputs and (one.low > 1 or (one.high or MAX_SIZE) < MAX_SIZE)
        }
        sizes = (ranges.get(n, "?") if isinstance(n, str) else str(n) for n in port.shape or ())
        return f"{port.name}: {port.dtype}[{'...' if port.shape is None else ','.join(sizes)}]"

    return [
        f"({', '.join(show(port, gear) for port in gear.inputs)}) -> "
        f"({', '.join(show(port, gear) for port in gear.outputs)})"
        for gear in read_description(store.path(artefact)).gears
    ]
