"""What is recorded of batches and their jobs. Importing this loads neither Celery nor ONNX."""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import itemgetter
from typing import Any, Literal, TypeVar, get_args

from graphkiln.pipeline.request.baseline import Baseline, Comparison
from graphkiln.pipeline.request.metrics import Metric
from graphkiln.pipeline.trials import Trial
from graphkiln.runtime.atomic import PUBLIC
from graphkiln.runtime.errors import RequestError, UnreachableError
from graphkiln.store import Key
from graphkiln.tasks.units import parse_seconds

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Priority = Literal["high", "normal", "low"]

STATES: tuple[State, ...] = get_args(State)
PRIORITIES: tuple[Priority, ...] = get_args(Priority)

USUAL_STAGES = ("check", "preprocess", "placement", "fusion", "build", "verify")
"""What a record means if it names none. It is part of the format: a new stage does not go here."""

FORMAT_VERSION = 1
"""Of all these records, and of schedules. Adding a field with a plain default does not raise it."""

_Record = TypeVar("_Record")

_LONGEST_KEPT_SECONDS = 100 * 365 * 86400  # Redis refuses a time much further off.


@dataclass(frozen=True)
class Failure:
    stage: str  # A stage's name, or "source" if the model could not be read at submission.
    message: str
    hint: str = ""
    kind: str = "error"  # Or: time, memory, crash, worker, store, damage, cpu, bug.


@dataclass(frozen=True)
class Spec:
    """What a job is to build. It never changes."""

    model: str
    profile: str
    precision: str
    target: str  # As requested: `options` has the resolved one.
    location: str  # Without its secrets.
    options: Mapping[str, Any]
    source: Key = ""  # Empty if it could not be captured.
    needs: Sequence[Key] = ()  # The model's files, and the calibration files.
    data: Key | None = None
    tolerance: float | None = None
    verify: bool = True
    time_limit: float | None = None  # For each stage. The worker's own, if None.
    memory_limit: int | None = None
    source_sha256: str = ""  # Of all that was captured.
    revision: str | None = None  # The Hub's commit.
    mode: int = PUBLIC  # The widest permissions that what is made from the source may have.
    metric: Metric = "max"
    baseline: Baseline | None = None  # In a schedule's run, the channel's model.
    measure: bool = False
    bank: Key | None = None  # A snapshot of the tuning bank, taken at submission.
    extra: str = ""  # The one that converts its source, if any must.

    @property
    def variant(self) -> str:
        return f"{self.profile}-{self.precision}-{self.target}"

    @property
    def label(self) -> str:
        return f"{self.model}/{self.variant}"

    @property
    def inputs(self) -> list[Key]:
        return [key for key in (self.source, *self.needs, self.data, self.bank) if key]


@dataclass
class Job:
    index: int
    spec: Spec
    state: State = "queued"
    stage: int = 0  # The next or present one, as an index into `stages`.
    stages: Sequence[str] = USUAL_STAGES  # Those that it goes through, in its compiler's order.
    output: Key | None = None  # The latest stage's result: in the end, the artefact.
    size: int | None = None
    built: bool = False  # Some compile stage ran.
    verified: bool = False
    unverified: str = ""  # Why not.
    difference: float | None = None  # What verification measured,
    tolerance: float | None = None  # what it allowed,
    measured_on: str = ""  # and on which inputs.
    plan: dict[str, str] | None = None  # The precisions that a search gave nodes, by name.
    choices: dict[str, str] | None = None  # The kernels that it took from the bank, by problem.
    speed: dict[str, Any] | None = None  # What the measure stage found,
    unmeasured: str = ""  # or why it could not.
    comparison: Comparison | None = None  # With its baseline, if that is another file.
    drift: dict[str, float] | None = None  # Only in a release: see schedules/drift.py.
    cpu: str | None = None  # The kind that runs its timed trials: that of its first worker to fit.
    trials_asked: int = 0  # Those that it has had to wait for,
    trials_done: int = 0  # and how many of them have ended.
    error: Failure | None = None
    worker: str | None = None
    attempts: int = 1
    setbacks: dict[str, int] | None = None  # How often each kind of failure has stopped it.
    started: float | None = None
    finished: float | None = None
    # For scheduling:
    identity: Key = ""  # Equal for jobs that build the same artefact.
    memory: int = 0  # What a stage is expected to need.
    built_for: str | None = None  # The base of its target, if its model turned out to need no more.
    verify_on: str | None = None  # The target whose queue takes the stages that run the model.
    extras: Mapping[str, Sequence[str]] | None = None  # The modules that its stages need, by stage.

    @property
    def stage_name(self) -> str:
        return self.stages[self.stage]

    @property
    def is_suspended(self) -> bool:
        return self.trials_done < self.trials_asked

    @property
    def cached(self) -> bool:
        return self.state == "succeeded" and not self.built

    @property
    def artefact(self) -> Key | None:
        return self.output if self.state == "succeeded" else None


@dataclass(frozen=True)
class Work:
    """What a slot does at one go: a job's stage, or a trial that the stage has asked for."""

    stage: str
    spec: Spec
    input: Key
    cpu: str | None = None
    trial: tuple[Key, Trial] | None = None


@dataclass(frozen=True)
class Awaited:
    """A trial for which a stage is suspended."""

    key: Key
    trial: Trial
    on: str | None  # The target or the kind of CPU that its worker needs.


@dataclass(frozen=True)
class Event:
    """One line of a job's timeline."""

    time: float
    what: str  # ran, cached, trials, erred, interrupted, retried, or the job's last state.
    stage: str = ""
    worker: str = ""
    seconds: float | None = None
    memory: int | None = None
    note: str = ""
    log: str = ""  # The end of what the stage printed.


@dataclass
class Summary:
    """A batch, without its jobs."""

    id: str
    manifest: str
    compiler: str
    submitted: float
    priority: Priority = "normal"
    schedule: str = ""
    finished: float | None = None
    counts: dict[str, int] = field(default_factory=dict)  # By state, and "cached".
    trials_asked: int = 0  # The sums over its jobs.
    trials_done: int = 0

    @property
    def total(self) -> int:
        return sum(self.counts.get(state, 0) for state in STATES)

    @property
    def ended(self) -> int:
        return self.total - self.counts.get("queued", 0) - self.counts.get("running", 0)

    @property
    def state(self) -> State:
        if self.finished is None:
            return "running" if self.counts.get("running") or self.ended else "queued"
        if self.counts.get("failed"):
            return "failed"
        return "cancelled" if self.counts.get("cancelled") else "succeeded"


def new_batch_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def no_such_batch(batch: str) -> RequestError:
    return RequestError(
        f"There is no batch {batch!r}.",
        hint="`graphkiln batches` lists them. Check GRAPHKILN_BROKER and GRAPHKILN_STORE; "
        "the records of old batches expire.",
    )


def check_format(version: object, subject: str) -> None:
    """Refuse records that a later release has written in a layout of its own."""
    if str(version) != str(FORMAT_VERSION):
        raise UnreachableError(
            f"{subject} needs a newer GraphKiln: its records have format version {version}, "
            f"and this release reads version {FORMAT_VERSION}.",
            hint="Upgrade GraphKiln here. Nothing was changed.",
        )


def retention_seconds() -> int:
    """Return how long the records of a finished batch are kept."""
    try:
        seconds = parse_seconds(os.environ.get("GRAPHKILN_KEEP") or "30d")
    except ValueError as error:
        raise RequestError(f"GRAPHKILN_KEEP: {error}.", "Correct it, or unset it.") from None
    return min(max(1, round(seconds)), _LONGEST_KEPT_SECONDS)


def count_states(jobs: Sequence[Job]) -> dict[str, int]:
    counts: dict[str, int] = dict.fromkeys([*STATES, "cached"], 0)
    for job in jobs:
        counts[job.state] += 1
        counts["cached"] += job.cached
    return counts


def to_fields(record: Any) -> dict[str, Any]:
    """Return a record's fields as JSON values, without those that are None."""
    return {
        name: to_fields(value) if isinstance(value, Spec | Failure) else value
        for name, value in vars(record).items()
        if value is not None
    }


def from_fields(kind: type[_Record], fields: dict[str, Any]) -> _Record:
    """Build a record. Unknown fields, which a later release may have added, are passed over."""
    defaults, arguments = _layout(kind)  # type: ignore[arg-type]
    return kind(*arguments(defaults | fields))  # Twice as fast as keywords.


def job_from_fields(fields: dict[str, Any], spec: dict[str, Any] | None = None) -> Job:
    """Build a job, whose spec is among its fields unless it is given apart."""
    job = from_fields(Job, fields | {"spec": from_fields(Spec, spec or fields["spec"])})
    job.error = from_fields(Failure, fields["error"]) if "error" in fields else None
    return job


@cache
def _layout(kind: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], tuple[Any, ...]]]:
    """Return a record's defaults, and what puts its fields in order."""
    known = dataclasses.fields(kind)
    defaults = {one.name: one.default for one in known if one.default is not dataclasses.MISSING}
    return defaults, itemgetter(*(one.name for one in known))
