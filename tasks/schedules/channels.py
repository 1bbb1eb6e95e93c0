"""A schedule's channel: the models of its last good runs, pinned in the store."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphkiln.pipeline.lookups import plan_key
from graphkiln.runtime.errors import RequestError
from graphkiln.store import DamagedError, Store, pins
from graphkiln.store.objects import is_key, object_name
from graphkiln.tasks.execution import request_of
from graphkiln.tasks.records.jobs import (
    FORMAT_VERSION,
    Job,
    Spec,
    Summary,
    check_format,
    job_from_fields,
    to_fields,
)
from graphkiln.tasks.reports.documents import Document, status_document
from graphkiln.tasks.schedules import baselines, gates
from graphkiln.tasks.schedules.copies import channel_pin
from graphkiln.tasks.schedules.drift import drift_after
from graphkiln.tasks.schedules.records import Release, Run, Schedule

if TYPE_CHECKING:
    from graphkiln.tasks.manifest.expansion import Expansion

RELEASES_KEPT = 5


def prepare_release(
    status: Document, jobs: Sequence[Job], store: Store, now: float
) -> Release | None:
    """Store and pin what a fetch of the channel needs. Return None if a model has been lost."""
    contents = {"version": FORMAT_VERSION, "status": status, "jobs": [*map(to_fields, jobs)]}
    data = json.dumps(contents).encode()
    models = [job.artefact for job in jobs if job.artefact]
    inputs = [key for job in jobs for key in job.spec.inputs]  # Some options deliver the source.
    key = hashlib.sha256(data).hexdigest()
    # Without its plan, the next run would search again, and might choose otherwise.
    plans = filter(None, (plan_key(request_of(job.spec, job.cpu), store) for job in jobs))
    pins.pin(store, channel_pin(status["batch"]), [key, *models, *inputs], plans)
    store.sync([store.put(data)])
    if not store.holds(models):
        return None
    files = json.dumps(sorted((job.spec.label, job.artefact) for job in jobs))
    return Release(status["batch"], now, key, hashlib.sha256(files.encode()).hexdigest())


def read_release(release: Release, store: Store) -> tuple[Document, list[Job]]:
    """Return a release's status document and jobs, without changing anything in the store."""
    data = store.files.read(object_name(release.contents)) if is_key(release.contents) else None
    if data is None or hashlib.sha256(data).hexdigest() != release.contents:
        raise DamagedError(
            f"The store at {store.shown} has lost or damaged the list of the models of batch "
            f"{release.batch}.",
            hint="Run the schedule again, or roll its channel back.",
        )
    contents = json.loads(data)
    check_format(contents["version"], f"The release of batch {release.batch}")
    jobs = [job_from_fields(fields) for fields in contents["jobs"]]
    for job in jobs if release.held_by else ():  # Whoever promotes it accepts it as it is.
        job.drift = None
    # The jobs are described anew, so that they have all of this version's fields.
    entries = status_document(Summary(release.batch, "", "", 0), jobs, None)["jobs"]
    return contents["status"] | {"jobs": entries}, jobs


def newest_release(schedule: Schedule) -> Release:
    if not schedule.releases:
        raise RequestError(
            f"No run of {schedule.name!r} has passed yet, so its channel is empty.",
            hint=f"See `graphkiln schedule history {schedule.name}`.",
        )
    return schedule.releases[0]


def with_baselines(
    expansion: "Expansion", batch: str, schedule: Schedule, store: Store
) -> "Expansion":
    """Tell each job of a run which of the channel's models it would replace."""
    if not schedule.releases:
        return expansion
    try:
        status, released = read_release(schedule.releases[0], store)
    except DamagedError:  # `judge` holds the run.
        return expansion
    before = baselines.predecessors(released, [wanted.spec for wanted in expansion.jobs])

    def told(spec: Spec) -> Spec:
        if (old := before.get(spec.label)) is None:
            return spec
        found = baselines.baseline_for(spec, old, status["compiler"], expansion.gates, batch)
        return replace(spec, baseline=found)

    return replace(expansion, jobs=[replace(one, spec=told(one.spec)) for one in expansion.jobs])


def inherit(
    jobs: Sequence[Job], schedule: Schedule, settings: Mapping[str, Any], store: Store
) -> None:
    """Give a run's jobs what later gates must know of the channel's past.

    That is their drift, and the speed of a file that could not be measured again.
    """
    try:
        released = read_release(schedule.releases[0], store)[1] if schedule.releases else []
    except DamagedError:  # `judge` holds the run.
        return
    rules = gates.Change(released, jobs, settings, store).settings
    speeds = {old.artefact: old.speed for old in released}
    before = baselines.predecessors(released, [job.spec for job in jobs])
    for job in jobs:
        if job.unmeasured and not job.speed:
            job.speed = speeds.get(job.artefact)
        if old := before.get(job.spec.label):
            job.drift = drift_after(old, job, rules["max_slowdown"], rules["max_error_growth"])


def judge(
    jobs: Sequence[Job], schedule: Schedule, settings: Mapping[str, Any], store: Store
) -> tuple[dict[str, str], str]:
    """Return the reason of each gate that keeps these jobs out, and what no gate could compare."""
    try:
        old = read_release(schedule.releases[0], store)[1] if schedule.releases else []
    except DamagedError as error:
        return {gates.lost_models.__name__: f"{error.message} So it cannot be compared."}, ""
    change = gates.Change(old, jobs, settings, store)
    return gates.find_objections(change), gates.summarise(gates.missing_comparisons(change))


def publish(schedule: Schedule, release: Release) -> None:
    """Move the channel on. A held run is thereby out of date."""
    # An unchanged release takes the place of its equal, so that a rollback always changes a file.
    is_unchanged = bool(schedule.releases) and schedule.releases[0].digest == release.digest
    schedule.releases = [release, *schedule.releases[is_unchanged:]][:RELEASES_KEPT]
    schedule.held = None


def promote(schedule: Schedule, history: list[Run], now: float, store: Store) -> Release:
    """Release the run that was held."""
    if (release := schedule.held) is None:
        raise RequestError(
            f"No run of {schedule.name!r} is held.",
            hint=f"See `graphkiln schedule history {schedule.name}`.",
        )
    _check_whole(release, schedule, store)
    publish(schedule, release)
    note = f"Released in spite of {', '.join(release.held_by)}."
    history.append(Run(now, "manual", "promoted", release.batch, note=note))
    return release


def roll_back(schedule: Schedule, history: list[Run], now: float, store: Store) -> Release:
    """Drop the channel's newest release, and return the one before it."""
    if len(schedule.releases) < 2:
        raise RequestError(
            f"The channel {schedule.name!r} has no earlier models to go back to.",
            hint=f"It keeps those of its last {RELEASES_KEPT} good runs that changed a file.",
        )
    _check_whole(schedule.releases[1], schedule, store)
    dropped, restored = schedule.releases.pop(0), schedule.releases[0]
    note = f"The channel went back from {dropped.batch}."
    history.append(Run(now, "manual", "rolled back", restored.batch, note=note))
    return restored


def _check_whole(release: Release, schedule: Schedule, store: Store) -> None:
    """A release may have waited for months, and moving the channel gives up another."""
    jobs = read_release(release, store)[1]
    if lost := [job.spec.label for job in jobs if job.artefact and not store.check(job.artefact)]:
        raise DamagedError(
            f"The store at {store.shown} has lost or damaged {len(lost)} of the models of batch "
            f"{release.batch}, such as {lost[0]}. The channel stays.",
            hint=f"`graphkiln schedule run {schedule.name}` can build them again.",
        )
