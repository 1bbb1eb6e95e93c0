"""The names of Celery's queues. They hold the compiler's version, so no job meets another's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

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


def queue_prefix(compiler: str) -> str:
    return f"graphkiln.{compiler[:12]}."


def queue_name(compiler: str, stage: str, target: str | None = None) -> str:
    """Name a stage's queue. A verification that needs a certain CPU has a queue for its target."""
    suffix = f".{target}" if stage == "verify" and target else ""
    return f"{queue_prefix(compiler)}{stage}{suffix}"


def split_queue_name(queue: str) -> tuple[str, str, str | None]:
    """Return the start of its compiler's fingerprint, its stage, and its target if it has one."""
    _, compiler, stage, *target = queue.split(".", 3)
    return compiler, stage, target[0] if target else None


def queues_served(compiler: str, stages: Iterable[str], targets: Iterable[str]) -> list[str]:
    kinds = [None, *targets]
    return list(dict.fromkeys(queue_name(compiler, s, kind) for s in stages for kind in kinds))
