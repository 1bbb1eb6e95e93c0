"""A schedule's channel: the models of its last good runs, pinned in the store."""

import hashlib
import json
import time
from collections.abc import Sequence
from pathlib import Path

from graphkiln.runtime.errors import RequestError
from graphkiln.store import Store, upkeep
from graphkiln.tasks.delivery import deliver
from graphkiln.tasks.jobs import FORMAT_VERSION, Job, check_format, job_from_fields, to_fields
from graphkiln.tasks.report import Document
from graphkiln.tasks.schedules import Release, Run, Schedule, Schedules

RELEASES_KEPT = 5


def prepare_release(status: Document, jobs: Sequence[Job], store: Store) -> Release | None:
    """Store and pin what `fetch_channel` needs. Return None if the store has lost a model."""
    contents = {"version": FORMAT_VERSION, "status": status, "jobs": [*map(to_fields, jobs)]}
    key = store.put(json.dumps(contents).encode())
    models = [job.artefact for job in jobs if job.artefact]
    inputs = [key for job in jobs for key in job.spec.inputs]  # Some options deliver the source.
    upkeep.pin(store, _pin(status["batch"]), [key, *models, *inputs])
    if not store.holds(models):
        drop_release(status["batch"], store)
        return None
    files = json.dumps(sorted((job.spec.label, job.artefact) for job in jobs))
    return Release(status["batch"], time.time(), key, hashlib.sha256(files.encode()).hexdigest())


def drop_release(batch: str, store: Store) -> None:
    upkeep.unpin(store, _pin(batch))


def fetch_channel(schedule: Schedule, folder: Path, store: Store) -> Document:
    if not schedule.releases:
        raise RequestError(
            f"No run of {schedule.name!r} has passed yet, so its channel is empty.",
            hint=f"See `graphkiln schedule history {schedule.name}`.",
        )
    contents = json.loads(store.get(schedule.releases[0].contents))
    check_format(contents["version"], f"The channel {schedule.name!r}")
    status: Document = contents["status"]
    deliver(status, [job_from_fields(fields) for fields in contents["jobs"]], folder, store)
    return status


def roll_back(schedules: Schedules, name: str, store: Store) -> Release:
    """Drop the channel's newest release, and return the one before it."""

    def drop(schedule: Schedule, history: list[Run]) -> tuple[Release, Release]:
        if len(schedule.releases) < 2:
            raise RequestError(
                f"The channel {name!r} has no earlier models to go back to.",
                hint=f"It keeps those of its last {RELEASES_KEPT} good runs that changed a file.",
            )
        dropped, restored = schedule.releases.pop(0), schedule.releases[0]
        note = f"The channel went back from {dropped.batch}."
        history.append(Run(time.time(), "manual", "rolled back", restored.batch, note=note))
        return dropped, restored

    dropped, restored = schedules.change(name, drop)
    drop_release(dropped.batch, store)
    return restored


def _pin(batch: str) -> str:
    return f"channel-{batch}"
