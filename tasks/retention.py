"""A batch's sources and models stay in the store for as long as its records do."""

import time
from collections.abc import Sequence

from graphkiln.store import DamagedError, Key, Store, pins
from graphkiln.tasks.jobs import STAGE_NAMES, Job, retention_seconds

_LONGEST_RUN_SECONDS = 30 * 86400  # Reached only if the batch never ends.


def pin_running(batch: str, jobs: Sequence[Job], store: Store) -> None:
    """Keep what the jobs start from, what they are working on, and whatever they will build."""
    results = {job.identity for job in jobs if job.identity}
    seconds = _LONGEST_RUN_SECONDS + retention_seconds()
    pins.pin(store, _name(batch), _objects(jobs), results, seconds, started=time.time())


def pin_ended(batch: str, jobs: Sequence[Job], seconds: float, store: Store) -> None:
    """Keep what `fetch` and `retry` need."""
    pins.pin(store, _name(batch), _objects(jobs), seconds=seconds, ended=time.time())


def unpin(batch: str, store: Store) -> None:
    pins.unpin(store, _name(batch))


def check_stored(jobs: Sequence[Job], store: Store) -> None:
    if not store.holds([*_objects(jobs)]):
        raise DamagedError(
            f"Files vanish from the store at {store.shown} as soon as they are written.",
            hint="Submit again. Nothing but `graphkiln cache gc` should delete files there.",
        )


def _objects(jobs: Sequence[Job]) -> set[Key]:
    built = (job for job in jobs if job.artefact or STAGE_NAMES[job.stage] == "verify")
    models = {job.output for job in built if job.output}
    return models.union(*(job.spec.inputs for job in jobs))


def _name(batch: str) -> str:
    return f"batch-{batch}"
