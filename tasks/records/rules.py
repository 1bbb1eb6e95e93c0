"""The job rules: which state may follow which, and when a job that fails is tried again.

The two tables are the only statement of them. `apply` and `record_failure` follow them where there
is no Redis. Redis's script is given the same tables, and lua/rules.lua follows them atomically.

A job that waits for trials is still running. Each trial has tries of its own.
"""

import time
from dataclasses import dataclass, replace
from typing import Literal

from graphkiln.tasks.records.jobs import Event, Failure, Job, State


@dataclass(frozen=True)
class Transition:
    before: tuple[State, ...]
    after: State
    stage: Literal["next", "first"] | None = None  # Where the job goes on, if not where it was.
    needs: str | None = None  # A field of the job that must not be empty,
    clears: tuple[str, ...] = ()  # those that it empties,
    dates: str | None = None  # and one that receives the time, unless it has one.
    new_attempt: bool = False
    event: str | None = None  # For the job's timeline.
    note: str | None = None


@dataclass(frozen=True)
class Retry:
    tries: int  # This many failures of one kind end the job,
    preface: str = ""  # and its error then starts with this.
    pause: float = 0  # In seconds, before each further try.
    transition: str = "repeat stage"


_BY_CPU = ("cpu", "built_for", "verify_on", "plan", "choices", "speed", "comparison")
"""What a job may get otherwise when it starts over, since another kind of CPU may take it."""

TRANSITIONS = {
    "start": Transition(("queued",), "running", dates="started"),
    "advance": Transition(("running",), "queued", stage="next"),
    "succeed": Transition(("running",), "succeeded", dates="finished", event="succeeded"),
    "fail": Transition(("running",), "failed", dates="finished", event="failed"),
    "cancel": Transition(("queued", "running"), "cancelled", dates="finished", event="cancelled"),
    "hand back": Transition(("running",), "queued"),  # Its worker was stopped: it is not to blame.
    "resume": Transition(("running",), "queued"),  # Its trials have ended.
    "repeat stage": Transition(("running",), "queued", new_attempt=True),
    "repeat all stages": Transition(
        ("running",), "queued", stage="first", clears=("output",), new_attempt=True
    ),
    # Times from two kinds of CPU cannot be compared, so what was chosen by them is chosen again.
    "change CPU": Transition(
        ("running",), "queued", stage="first", clears=("output", *_BY_CPU), new_attempt=True
    ),
    # `graphkiln retry`. A job without an identity has no source: only `submit` reads files.
    "retry": Transition(
        ("failed", "cancelled"),
        "queued",
        stage="first",
        needs="identity",
        clears=("output", "error", "setbacks", "started", "finished", *_BY_CPU),
        new_attempt=True,
        event="retried",
    ),
    "adopt": Transition(
        ("queued", "running"),
        "queued",
        stage="first",
        clears=("output", "started", *_BY_CPU),
        event="retried",
        note="It starts over with another compiler, because no worker has the one that it needed.",
    ),
}

RETRIES = {
    "crash": Retry(3, "Quarantined after {tries} crashes. "),
    "worker": Retry(5, "Quarantined: {tries} workers were lost while running this job."),
    "store": Retry(4, pause=3),
    "damage": Retry(3, transition="repeat all stages"),  # An earlier stage's result is gone.
    "cpu": Retry(3, transition="change CPU"),  # No worker is left that can run its trials.
}
"""By `Failure.kind`. Any other kind would only happen again, so it ends the job at once."""

NO_RETRY = Retry(1)
TRIALS_NOTE = "{count} in all."  # Of the event that tells of a wait for trials.


def apply(name: str, job: Job, timeline: list[Event]) -> bool:
    """Make a transition, unless the job's state forbids it. Return whether it was made."""
    rule, now = TRANSITIONS[name], time.time()
    if job.state not in rule.before or (rule.needs and not getattr(job, rule.needs)):
        return False
    job.state = rule.after
    job.attempts += rule.new_attempt
    if rule.stage:
        job.stage = job.stage + 1 if rule.stage == "next" else 0
    vars(job).update(dict.fromkeys(rule.clears))
    if rule.dates:
        setattr(job, rule.dates, getattr(job, rule.dates) or now)
    if rule.event:
        stage, note = (job.error.stage, job.error.message) if job.error else ("", rule.note or "")
        timeline.append(Event(now, rule.event, stage, note=note))
    return True


def record_failure(failure: Failure, job: Job, timeline: list[Event]) -> float:
    """Queue the job again, or end it if it has no tries left. Return how long it is to wait."""
    retry = RETRIES.get(failure.kind, NO_RETRY)
    job.setbacks = job.setbacks or {}
    if _has_tries_left(failure, retry, job.setbacks):
        apply(retry.transition, job, timeline)
        return retry.pause
    _give_up(failure, retry, job, timeline)
    return 0


def record_trial_failure(
    failure: Failure, setbacks: dict[str, int], job: Job, timeline: list[Event]
) -> float:
    """Return how long to wait. If the job is still running, it is the trial that is tried again."""
    retry = RETRIES.get(failure.kind, NO_RETRY)
    if TRANSITIONS[retry.transition].stage:  # The job's earlier stages are to blame.
        return record_failure(failure, job, timeline)
    if _has_tries_left(failure, retry, setbacks):
        return retry.pause
    _give_up(failure, retry, job, timeline)
    return 0


def _has_tries_left(failure: Failure, retry: Retry, setbacks: dict[str, int]) -> bool:
    setbacks[failure.kind] = setbacks.get(failure.kind, 0) + 1
    return setbacks[failure.kind] < retry.tries


def _give_up(failure: Failure, retry: Retry, job: Job, timeline: list[Event]) -> None:
    job.error = replace(failure, message=retry.preface.format(tries=retry.tries) + failure.message)
    apply("fail", job, timeline)
