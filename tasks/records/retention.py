"""A batch's sources and models stay in the store for as long as its records do."""

import time
from collections.abc import Sequence
from contextlib import suppress

from graphkiln.pipeline.stages import follows_build
from graphkiln.runtime.errors import UnreachableError
from graphkiln.store import DamagedError, Key, Store, pins
from graphkiln.tasks.records.jobs import Job, retention_seconds

_LONGEST_RUN_SECONDS = 30 * 86400  # Reached only if the batch never ends.
_GIVEN_UP_SECONDS = 86400


def pin_running(batch: str, jobs: Sequence[Job], store: Store) -> None:
    """Keep what the jobs start from, what they are working on, and whatever they will build."""
    results = {job.identity for job in jobs if job.identity}
    seconds = _LONGEST_RUN_SECONDS + retention_seconds()
    pins.pin(store, _name(batch), objects_of(jobs), results, seconds, started=time.time())


def pin_ended(batch: str, jobs: Sequence[Job], seconds: float, store: Store) -> None:
    """Keep what `fetch` and `retry` need."""
    pins.pin(store, _name(batch), objects_of(jobs), seconds=seconds, ended=time.time())


def unpin(batch: str, store: Store) -> None:
    pins.unpin(store, _name(batch))


def give_up(batch: str, jobs: Sequence[Job], store: Store) -> None:
    """Let go of a batch that was not recorded, but not at once: only the reply may have failed."""
    with suppress(UnreachableError):
        pin_ended(batch, jobs, _GIVEN_UP_SECONDS, store)


def secure_model(model: Key, store: Store) -> None:
    """Make sure that a job's model stays. A collector may have read the pin before it was built."""
    pins.await_collectors(store)
    store.share([model])
    require([model], store)


def require(keys: Sequence[Key], store: Store) -> None:
    if not store.holds(keys):
        raise DamagedError(
            f"Files vanish from the store at {store.shown} as soon as they are written.",
            hint="Submit again. Nothing but `graphkiln cache gc` should delete files there.",
        )


def objects_of(jobs: Sequence[Job]) -> set[Key]:
    built = (job for job in jobs if job.artefact or follows_build(job.stage_name))
    models = {job.output for job in built if job.output}
    return models.union(*(job.spec.inputs for job in jobs))


def _name(batch: str) -> str:
    return f"batch-{batch}"
