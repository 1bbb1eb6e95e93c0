"""The gates that a schedule's run must pass to replace its channel's models.

A gate is a function that yields a sentence for each thing that it objects to. To add one, put it
in `GATES`, and give `manifest_schema.Gates` a field of the same name, whose value it then receives.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from graphkiln.pipeline.graph.dims import MAX_SIZE
from graphkiln.runtime.container import read_description
from graphkiln.runtime.description import Gear, Port
from graphkiln.runtime.errors import ModelError
from graphkiln.runtime.text import one_line
from graphkiln.store import DamagedError, Store
from graphkiln.tasks.manifest import schema as manifest_schema
from graphkiln.tasks.records.jobs import Job
from graphkiln.tasks.units import show_bytes

_MOST_FINDINGS_SHOWN = 3


class Change:
    """The jobs of a channel's release, and those of the run that would replace it."""

    def __init__(self, old: Sequence[Job], new: Sequence[Job], store: Store) -> None:
        self.old, self.new, self.store = old, new, store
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
    )
}


def find_objections(change: Change, settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the reason of each gate that holds the run. `settings` are a manifest's `gates`."""
    reasons = {}
    for name, gate in GATES.items():
        setting = settings.get(name, manifest_schema.Gates.model_fields[name].default)
        if setting not in (None, "allow") and (found := [*dict.fromkeys(gate(change, setting))]):
            more = len(found) - _MOST_FINDINGS_SHOWN
            shown = " ".join(found[:_MOST_FINDINGS_SHOWN])
            reasons[name] = one_line(f"{shown} And {more} more." if more > 0 else shown)
    return reasons


def _target(job: Job) -> str:
    """`host` stands for another target on each machine."""
    return str(job.spec.options.get("target", job.spec.target))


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
