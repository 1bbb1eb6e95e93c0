"""Celery's queues, and who serves them.

A queue's name says all that its tasks need of a worker, and a worker takes from every queue whose
needs it meets. A stage's trials wait in that stage's queues.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from graphkiln.pipeline.stages import STAGES
from graphkiln.tasks.records.jobs import Job, Summary

ON_TARGET = [name for name, stage in STAGES.items() if stage.runs_model]
"""The stages that run the built model. Each has a queue for every target and kind of CPU too."""

PRIORITY_SEPARATOR = ":"
"""Kombu keeps a queue as one Redis list for each priority: NAME, NAME:1, NAME:2 and so on."""


class Queue(NamedTuple):
    """What a task needs of its worker. `queue_of` in lua/places.lua spells the same names."""

    compiler: str  # The start of its fingerprint.
    stage: str
    extras: Sequence[str] = ()  # At most one, of `EXTRAS` in formats/extras.py.
    on: str | None = None  # A target that its CPU runs, or the kind of its CPU.

    @classmethod
    def named(cls, name: str) -> "Queue":
        _, compiler, work, *on = name.split(".", 3)
        stage, *extras = work.split("+")
        return cls(compiler, stage, extras, *on)

    @property
    def name(self) -> str:
        suffix = f".{self.on}" if self.on and self.stage in ON_TARGET else ""
        return f"{queue_prefix(self.compiler)}{'+'.join([self.stage, *self.extras])}{suffix}"


@dataclass(frozen=True)
class Chain:
    """A job's remaining stages, or one trial, to be sent."""

    job: str  # BATCH/INDEX, or the trial's key.
    stage: int
    epoch: int
    priority: int  # Of the first link. The others go before all jobs that have not started.
    queues: Sequence[str]


@dataclass
class Worker:
    name: str
    pid: int
    release: str
    compiler: str
    store: str
    stages: Sequence[str]
    targets: Sequence[str]  # Those that its CPU runs, and so can verify.
    slots: int
    memory: int
    started: float
    draining: bool = False
    trouble: str = ""  # What keeps it from working, if anything does.
    jobs: list[str] = field(default_factory=list)  # What its busy slots work for, as BATCH/INDEX.
    cpu: str | None = None  # Its kind.
    extras: Sequence[str] = ()  # Those that it has,
    exporters: dict[str, str] = field(default_factory=dict)  # and the versions in each.

    @property
    def queues(self) -> list[str]:
        extras = [[], *([extra] for extra in self.extras)]
        needs = product(self.stages, extras, [None, *self.targets, self.cpu])
        return list(dict.fromkeys(Queue(self.compiler, *each).name for each in needs))


def is_trial(task: str) -> bool:
    return "/" not in task


def queue_prefix(compiler: str) -> str:
    return f"graphkiln.{compiler[:12]}."


def queue_of(summary: Summary, job: Job) -> str:
    extras = (job.extras or {}).get(job.stage_name, ())
    return Queue(summary.compiler, job.stage_name, extras, job.verify_on).name


def why_unserved(queue: str, workers: Sequence[Worker]) -> str | None:
    """Say why no worker takes from this queue, or return None if one does."""
    workers = [worker for worker in workers if not worker.draining]
    if not workers:
        return "No worker is running. Start one with `graphkiln worker`."
    compiler, stage, extras, on = Queue.named(queue)
    peers = [worker for worker in workers if queue.startswith(queue_prefix(worker.compiler))]
    if not peers:
        others = ", ".join(sorted({f"{w.compiler[:12]} ({w.release})" for w in workers}))
        return (
            f"It needs compiler {compiler}, and the workers have {others}. Start a worker with "
            "the submitter's GraphKiln and libraries, or run `graphkiln retry BATCH` with theirs."
        )
    if all(worker.trouble for worker in peers):
        return peers[0].trouble
    if not (peers := [worker for worker in peers if stage in worker.stages]):
        return f"No worker takes the {stage} stage. Start one: `graphkiln worker --stages {stage}`."
    if not (peers := [worker for worker in peers if {*extras} <= {*worker.extras}]):
        return (
            f"No worker of the {stage} stage has {' and '.join(extras)}. Start one after "
            f"`pip install 'graphkiln[{','.join(extras)}]'`."
        )
    if on and not any(on in (*worker.targets, worker.cpu) for worker in peers):
        return (
            f"The last worker whose CPU runs {on} has gone. Unless one comes within a "
            "minute, another does what it can."
        )
    return None
