"""Reading the farm's records in Redis. Nothing here changes them."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

from graphkiln.tasks.records.broker import FORMAT_KEY, PREFIX, Broker
from graphkiln.tasks.records.jobs import (
    FORMAT_VERSION,
    STATES,
    USUAL_STAGES,
    Event,
    Job,
    Summary,
    check_format,
    from_fields,
    job_from_fields,
    no_such_batch,
)
from graphkiln.tasks.records.queues import ON_TARGET, PRIORITY_SEPARATOR, is_trial
from graphkiln.tasks.records.scripts import read_script

CHUNK = 1000
"""Jobs handled in one call, so that a huge batch never holds Redis up for more than a moment."""

PLACES = {"USUAL_STAGES": USUAL_STAGES, "ON_TARGET": ON_TARGET}
"""What lua/places.lua is told."""

_READ_JOBS = read_script("read")


def batch_key(batch: str, part: str = "") -> str:
    if not batch.replace("-", "").isalnum():
        raise no_such_batch(batch)
    return f"{PREFIX}batch:{batch}{part}"


class RedisLedger:
    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.redis = broker.connect()
        self._waiting = self.redis.register_script(read_script("places", "waiting", **PLACES))

    def check_format(self) -> None:
        version = self.redis.get(FORMAT_KEY) or FORMAT_VERSION
        check_format(version, f"The broker at {self.broker.shown}")

    def batches(self, limit: int) -> list[Summary]:
        """Return the latest batches, newest first."""
        return self._summaries(self.redis.zrange(f"{PREFIX}batches", 0, limit - 1, desc=True))

    def open_batches(self) -> list[Summary]:
        """Return the batches that have not ended."""
        return self._summaries(sorted(self.redis.smembers(f"{PREFIX}open")))

    def summary(self, batch: str) -> Summary:
        for summary in self._summaries([batch]):
            return summary
        raise no_such_batch(batch)

    def jobs(self, batch: str) -> list[Job]:
        return self._read_jobs(batch, range(self.summary(batch).total))

    def job(self, batch: str, index: int) -> Job | None:
        found = self._read_jobs(batch, range(self.summary(batch).total)[index : index + 1])
        return found[0] if found else None

    def highlights(self, batch: str) -> list[Job]:
        """Return at least the failed and running jobs, and one for each reason to warn."""
        return self._read_jobs(batch, range(self.summary(batch).total), "highlights")

    def events(self, batch: str, index: int) -> list[Event]:
        text = self.redis.hget(batch_key(batch, ":events"), index) or ""
        return [from_fields(Event, fields) for fields in json.loads(f"[{text}]")]

    def depths(self) -> dict[str, int]:
        """Count the queued jobs and trials by the queue that each waits for."""
        return dict(self._ask("depths"))

    def backlog(self) -> dict[str, int]:
        """Count the queued and running tasks by the target that their CPU must run, or `any`."""
        return dict(self._ask("backlog"))

    def job_of(self, task: str) -> str | None:
        """Return the job for which a task runs, as BATCH/INDEX."""
        if not is_trial(task):
            return task
        record = self.redis.hget(f"{PREFIX}trials", task)
        return json.loads(record).get("owner") if record else None

    def offered(self) -> set[str]:
        """Return the queues in which Celery has messages, of which a batch offers 64 at a time."""
        lines = list(self.redis.smembers(f"{PREFIX}lines"))
        with self.redis.pipeline(transaction=False) as pipe:
            for line in lines:
                pipe.exists(f"{PREFIX}line:{line}")
            filled = compress(lines, pipe.execute())
        return {line.partition(PRIORITY_SEPARATOR)[0] for line in filled}

    def holds_jobs(self, worker: str) -> bool:
        return bool(self.redis.exists(f"{PREFIX}load:{worker}"))

    def metrics(self) -> dict[str, float]:
        """Return totals.

        They are jobs:STATE, stages:ran|cached:STAGE, seconds:STAGE, retries:KIND,
        trials:ran|cached and `trial seconds`.
        """
        totals = self.redis.hgetall(f"{PREFIX}metrics")
        return {name: float(totals[name]) for name in sorted(totals)}

    def _read_jobs(self, batch: str, indices: range, *mode: str) -> list[Job]:
        keys = batch_key(batch, ":jobs"), batch_key(batch, ":specs")
        with self.redis.pipeline(transaction=False) as pipe:
            for first in indices[::CHUNK]:
                pipe.eval(_READ_JOBS, 2, *keys, first, min(first + CHUNK, indices.stop) - 1, *mode)
            replies = pipe.execute()
        jobs = [
            job_from_fields(fields, spec)
            for texts in replies
            for fields, spec in zip(*map(json.loads, texts), strict=True)
        ]
        running = [job for job in jobs if job.state == "running"]
        lapsed = set(self._ask("lapsed")) if running else ()
        for job in running:
            if f"{batch}/{job.index}" in lapsed:
                job.state = "queued"
        return jobs

    def _summaries(self, batches: Iterable[str]) -> list[Summary]:
        with self.redis.pipeline(transaction=False) as pipe:
            for batch in batches:
                pipe.hgetall(batch_key(batch))
            summaries = [_summary(header) for header in pipe.execute() if header]
        if running := [summary for summary in summaries if summary.counts["running"]]:
            lapsed = Counter(job.partition("/")[0] for job in self._ask("lapsed"))
            for summary in running:
                waiting = min(lapsed[summary.id], summary.counts["running"])
                summary.counts["running"] -= waiting
                summary.counts["queued"] += waiting
        return summaries

    def _ask(self, query: str) -> Any:
        return json.loads(self._waiting(args=[PREFIX, query, "{}"]))


def _summary(header: Mapping[str, str]) -> Summary:
    times = {name: float(header[name]) for name in ("submitted", "finished") if name in header}
    counts = {name: int(header[name]) for name in (*STATES, "cached")}
    trials = {name: int(header.get(name, 0)) for name in ("trials_asked", "trials_done")}
    return from_fields(Summary, {**header, **times, **trials, "counts": counts})
