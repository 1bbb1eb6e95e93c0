"""Celery's queues, and who serves them. A name holds the compiler, so no job meets another's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from graphkiln.pipeline.stages import STAGES
from graphkiln.tasks.records.jobs import Job, Summary

ON_TARGET = [name for name, stage in STAGES.items() if stage.runs_model]
"""The stages that run the built model. Each has a queue for every target too."""

PRIORITY_SEPARATOR = ":"
"""Kombu keeps a queue as one Redis list for each priority: NAME, NAME:1, NAME:2 and so on."""


@dataclass(frozen=True)
class Chain:
    """A job's remaining stages, to be sent."""

    job: str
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
    jobs: list[str] = field(default_factory=list)  # Running now, as BATCH/INDEX.

    @property
    def queues(self) -> list[str]:
        pairs = product(self.stages, [None, *self.targets])
        return list(dict.fromkeys(queue_name(self.compiler, *pair) for pair in pairs))


def queue_prefix(compiler: str) -> str:
    return f"graphkiln.{compiler[:12]}."


def queue_name(compiler: str, stage: str, target: str | None = None) -> str:
    suffix = f".{target}" if stage in ON_TARGET and target else ""
    return f"{queue_prefix(compiler)}{stage}{suffix}"


def split_queue_name(queue: str) -> tuple[str, str, str | None]:
    """Return the start of its compiler's fingerprint, its stage, and its target if it has one."""
    _, compiler, stage, *target = queue.split(".", 3)
    return compiler, stage, target[0] if target else None


def queue_of(summary: Summary, job: Job) -> str:
    return queue_name(summary.compiler, job.stage_name, job.verify_on)


def why_unserved(queue: str, workers: Sequence[Worker]) -> str | None:
    """Say why no worker takes from this queue, or return None if one does."""
    workers = [worker for worker in workers if not worker.draining]
    if not workers:
        return "No worker is running. Start one with `graphkiln worker`."
    compiler, stage, target = split_queue_name(queue)
    peers = [worker for worker in workers if queue.startswith(queue_prefix(worker.compiler))]
    if not peers:
        others = ", ".join(sorted({f"{w.compiler[:12]} ({w.release})" for w in workers}))
        return (
            f"It needs compiler {compiler}, and the workers have {others}. Start a worker with "
            "the submitter's GraphKiln and libraries, or run `graphkiln retry BATCH` with theirs."
        )
    if all(worker.trouble for worker in peers):
        return peers[0].trouble
    if not any(stage in worker.stages for worker in peers):
        return f"No worker takes the {stage} stage. Start one: `graphkiln worker --stages {stage}`."
    if not any(queue in worker.queues for worker in peers):
        return (
            f"The last worker whose CPU runs {target} has gone. Unless one comes within a "
            "minute, another tries to verify it under qemu-user."
        )
    return None
