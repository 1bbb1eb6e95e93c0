"""What the dashboard knows, as JSON documents. Each page shows one of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from graphkiln.farm.base import Farm
from graphkiln.pipeline.stages import STAGES
from graphkiln.runtime.errors import GraphKilnError, RequestError
from graphkiln.tasks.records import roster
from graphkiln.tasks.records.jobs import Job
from graphkiln.tasks.records.ledger import RedisLedger
from graphkiln.tasks.records.queues import Queue, Worker, why_unserved
from graphkiln.tasks.reports.documents import (
    Document,
    event_document,
    status_document,
    summary_document,
    worker_document,
)
from graphkiln.tasks.schedules import channels
from graphkiln.tasks.schedules.changes import Schedules
from graphkiln.tasks.schedules.records import Run, Schedule, no_such_schedule
from graphkiln.tasks.schedules.report import run_document, schedule_document

_RUNS_SHOWN = 100
_JOBS_NAMED = 200


def redis_ledger(farm: Farm) -> RedisLedger | None:
    """A farm without Redis has batches, but no workers, queues or schedules."""
    return farm.records if isinstance(farm.records, RedisLedger) else None


def batches(farm: Farm, limit: int) -> Document:
    found = farm.records.batches(limit + 1)
    return {"batches": [*map(summary_document, found[:limit])], "more": len(found) > limit}


def batch(farm: Farm, batch: str) -> Document:
    released = _released(farm, batch)
    return released[0] if released else farm.status(farm.find(batch))


def job(farm: Farm, batch: str, index: int) -> Document:
    if (released := _released(farm, batch)) and index < len(released[1]):
        options = released[1][index].spec.options
        return {**released[0]["jobs"][index], "batch": batch, "options": options, "events": []}
    batch = farm.find(batch)
    if not (found := farm.records.job(batch, index)):
        raise RequestError(f"Batch {batch} has no job {index}.", "Choose one from its page.")
    return {
        **status_document(farm.records.summary(batch), [found], farm.workers())["jobs"][0],
        "batch": batch,
        "options": found.spec.options,
        "events": [*map(event_document, farm.records.events(batch, index))],
    }


def workers(farm: Farm) -> Document:
    ledger = redis_ledger(farm)
    found = roster.list_workers(ledger) if ledger else []
    totals = ledger.metrics() if ledger else {}
    return {
        "shared": farm.is_shared,
        "workers": [*map(worker_document, found)],
        "labels": dict(_labels(farm, found)),
        "queues": [
            _queue(name, depth, found)
            for name, depth in sorted((ledger.depths() if ledger else {}).items())
        ],
        "stages": [_stage(name, totals) for name in STAGES],
        "retries": totals_under("retries:", totals),
    }


def _queue(name: str, depth: int, workers: Sequence[Worker]) -> Document:
    compiler, stage, extras, on = Queue.named(name)
    needs = {"compiler": compiler, "stage": stage, "target": on, "extras": extras}
    return needs | {"depth": depth, "unserved": why_unserved(name, workers)}


def _labels(farm: Farm, workers: Sequence[Worker]) -> Iterator[tuple[str, str]]:
    """Name the jobs that are running, whose ids say nothing to a reader."""
    for job_id in islice((job for worker in workers for job in worker.jobs), _JOBS_NAMED):
        batch, _, index = job_id.partition("/")
        with suppress(RequestError):  # Its batch has just expired.
            if found := farm.records.job(batch, int(index)):
                yield job_id, found.spec.label


def totals_under(prefix: str, totals: Mapping[str, float]) -> dict[str, int]:
    return {name[len(prefix) :]: int(n) for name, n in totals.items() if name.startswith(prefix)}


def _stage(name: str, totals: Mapping[str, float]) -> dict[str, Any]:
    counts = {how: int(totals.get(f"stages:{how}:{name}", 0)) for how in ("ran", "cached")}
    return {"name": name, **counts, "seconds": totals.get(f"seconds:{name}", 0.0)}


def schedules(farm: Farm) -> Document:
    if not (ledger := redis_ledger(farm)):
        return {"schedules": [], "schedulers": []}
    reader = Schedules(ledger, farm.store)
    found = [_schedule(each, runs, reader.now(), 1) for each, runs in reader.survey()]
    return {"schedules": found, "schedulers": roster.scheduler_hosts(ledger)}


def schedule(farm: Farm, name: str) -> Document:
    if not (ledger := redis_ledger(farm)):
        raise RequestError(f"There is no schedule {name!r}.", "Schedules need Redis.")
    reader = Schedules(ledger, farm.store)
    if (found := reader.look(name)).schedule is None:
        raise no_such_schedule(name)
    return _schedule(found.schedule, found.runs, reader.now(), _RUNS_SHOWN)


def _schedule(schedule: Schedule, runs: Sequence[Run], now: float, most_runs: int) -> Document:
    shown = [*map(run_document, runs[:most_runs])]
    return schedule_document(schedule, runs, now) | {"runs": shown}


def channel_jobs(farm: Farm, ledger: RedisLedger) -> Iterator[tuple[str, Job]]:
    """Yield the jobs of each channel's newest release, with the schedule's name."""
    for each, _ in Schedules(ledger, farm.store).survey():
        with suppress(GraphKilnError):  # The store is away, or has lost the release.
            for release in each.releases[:1]:
                yield from (
                    (each.name, job) for job in channels.read_release(release, farm.store)[1]
                )


def _released(farm: Farm, batch: str) -> tuple[Document, list[Job]] | None:
    """Return the status and jobs of a batch whose records are gone, if a channel keeps it."""
    if not (ledger := redis_ledger(farm)):
        return None
    with suppress(RequestError):
        farm.find(batch)
        return None
    for each, _ in Schedules(ledger, farm.store).survey():
        for release in filter(None, [*each.releases, each.held]):
            if release.batch == batch:
                return channels.read_release(release, farm.store)
    return None
