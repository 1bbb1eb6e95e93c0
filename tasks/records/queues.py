"""The names of Celery's queues. They hold the compiler's version, so no job meets another's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphkiln.pipeline.stages import STAGES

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


def queue_prefix(compiler: str) -> str:
    return f"graphkiln.{compiler[:12]}."


def queue_name(compiler: str, stage: str, target: str | None = None) -> str:
    suffix = f".{target}" if stage in ON_TARGET and target else ""
    return f"{queue_prefix(compiler)}{stage}{suffix}"


def split_queue_name(queue: str) -> tuple[str, str, str | None]:
    """Return the start of its compiler's fingerprint, its stage, and its target if it has one."""
    _, compiler, stage, *target = queue.split(".", 3)
    return compiler, stage, target[0] if target else None


def queues_served(compiler: str, stages: Iterable[str], targets: Iterable[str]) -> list[str]:
    kinds = [None, *targets]
    return list(dict.fromkeys(queue_name(compiler, s, kind) for s in stages for kind in kinds))
