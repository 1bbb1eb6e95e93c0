"""Changing job records in Redis. Each change is one call of the script in lua/."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import redis

from graphkiln.pipeline.trials import Trial
from graphkiln.runtime.errors import UnreachableError
from graphkiln.tasks.records import rules
from graphkiln.tasks.records.broker import FORMAT_KEY, PREFIX, Broker
from graphkiln.tasks.records.jobs import (
    FORMAT_VERSION,
    Awaited,
    Event,
    Failure,
    Job,
    Spec,
    Summary,
    Work,
    count_states,
    from_fields,
    retention_seconds,
    to_fields,
)
from graphkiln.tasks.records.ledger import CHUNK, PLACES, RedisLedger, batch_key
from graphkiln.tasks.records.queues import Chain, queue_prefix
from graphkiln.tasks.records.scripts import read_script

Send = Callable[[Sequence[Chain]], None]

_Item = TypeVar("_Item")

_RULES = {name: vars(rules)[name] for name in ("TRANSITIONS", "RETRIES", "NO_RETRY", "TRIALS_NOTE")}
_SCRIPT = read_script("places", "rules", "trials", "recovery", "commands", **_RULES, **PLACES)
_PARTS = (":specs", ":jobs", ":backlog")
_UNOPENED_SECONDS = 600  # What a submitter wrote before it died is gone after this long.


@dataclass(frozen=True)
class Lease:
    job: str  # BATCH/INDEX, or a trial's key.
    token: str
    work: Work


class Records(RedisLedger):
    def __init__(self, broker: Broker, send: Send) -> None:
        super().__init__(broker)
        self._script = self.redis.register_script(_SCRIPT)
        self._send = send

    def open_batch(self, summary: Summary, jobs: Sequence[Job]) -> None:
        """Record a batch and start it. If this stops half-way, the batch never existed."""
        queued = [job.index for job in jobs if job.state == "queued"]
        if queued:
            self._send([])  # It gets ready now, so the messages follow the record without a pause.
        ranks = {index: rank for rank, index in enumerate(queued)}
        try:
            for chunk in _chunks(jobs):
                self._write(summary.id, chunk, ranks)
        except redis.ResponseError:  # If Redis is full, running batches need the room back now.
            self.redis.delete(*(batch_key(summary.id, part) for part in _PARTS))
            raise
        header = {**to_fields(summary), **count_states(jobs), "keep": retention_seconds()}
        header["queues"] = queue_prefix(summary.compiler)
        del header["counts"]
        with self.redis.pipeline() as pipe:
            pipe.set(FORMAT_KEY, FORMAT_VERSION, nx=True)
            pipe.hset(batch_key(summary.id), mapping=header)
            pipe.expire(batch_key(summary.id), _UNOPENED_SECONDS).execute()
        if not self._call("open", batch=summary.id, total=len(jobs)):
            raise UnreachableError(
                f"The broker at {self.broker.shown} lost records while they were being written.",
                hint="Submit again. `graphkiln doctor` checks its persistence and eviction.",
            )

    def cancel(self, batch: str) -> int:
        # From the end, so that cancelling one job does not send the next.
        return self._call_on_jobs("cancel", batch, range(self.summary(batch).total)[::-1])

    def retry(self, batch: str) -> int:
        return self._call_on_jobs("retry", batch, range(self.summary(batch).total))

    def adopt(self, batch: str, compiler: str, changes: Mapping[int, dict[str, Any]]) -> int:
        """Move a batch to another compiler, with `changes` to its jobs. Count the unfinished."""
        moved, given = 0, {"batch": batch, "queues": queue_prefix(compiler)}
        for chunk in _chunks([*changes]):
            some = {str(index): changes[index] for index in chunk}
            moved += self._call("adopt", indices=[*some], changes=some, **given)
        self._call("adopted", batch=batch, compiler=compiler)
        return moved

    def claim(self, job: str, stage: int, epoch: int, token: str, **worker: Any) -> Lease | None:
        """Take a stage or a trial. `worker` gives our name, compiler, memory, targets and cpu."""
        found = self._call("claim", job=job, stage=stage, epoch=epoch, token=token, **worker)
        if not found:
            return None
        spec = from_fields(Spec, json.loads(found["spec"]))
        trial = (job, Trial(**json.loads(found["trial"]))) if "trial" in found else None
        work = Work(found["stage"], spec, found.get("input", spec.source), found.get("cpu"), trial)
        return Lease(job, token, work)

    def renew(self, lease: Lease) -> bool:
        return bool(self._call("renew", job=lease.job, token=lease.token))

    def commit(self, lease: Lease, changes: Mapping[str, Any], event: Event, last: bool) -> bool:
        """Record a stage's result. Return whether the job's chain is to go on."""
        given = {"changes": changes, "event": to_fields(event), "last": last}
        return bool(self._call("commit", job=lease.job, token=lease.token, **given))

    def suspend(self, lease: Lease, wanted: Sequence[Awaited]) -> None:
        """Give up a job's slot. Its stage is queued again when these trials have run."""
        trials = [
            {"id": one.key, "on": one.on or False, "call": json.dumps(vars(one.trial))}
            for one in wanted
        ]
        self._call("suspend", job=lease.job, token=lease.token, trials=trials)

    def fail(self, lease: Lease, failure: Failure, event: Event) -> None:
        """Record a stage's failure. `RETRIES` says whether the job is tried again."""
        given = {"failure": to_fields(failure), "event": to_fields(event)}
        self._call("fail", job=lease.job, token=lease.token, **given)

    def release(self, worker: str, blame: bool) -> None:
        """Hand back a worker's jobs. With `blame`, each counts it as a worker lost."""
        self._call("release", worker=worker, blame=blame)

    def recover(self) -> bool:
        """Restart the jobs whose worker or message is lost, unless somebody has just done so."""
        return bool(self._call("recover"))

    def take_closed(self) -> list[str]:
        """Return batches that have ended. Each is returned to one caller."""
        return list(self.redis.spop(f"{PREFIX}closed", 100))

    def put_closed(self, batch: str) -> None:
        self.redis.sadd(f"{PREFIX}closed", batch)

    def seconds_kept(self, batch: str) -> float | None:
        """Return how much longer a batch's records stay, or None if it has not ended."""
        seconds = self.redis.ttl(batch_key(batch))
        return None if seconds == -1 else max(seconds, 0)

    def _call(self, command: str, **given: Any) -> Any:
        reply = json.loads(self._script(args=[PREFIX, command, _encode(given)]))
        if reply["chains"]:
            self._send([Chain(**chain) for chain in reply["chains"]])
        return reply["result"]

    def _call_on_jobs(self, command: str, batch: str, indices: Sequence[int]) -> int:
        chunks = ([*map(str, chunk)] for chunk in _chunks(indices))
        return sum(self._call(command, batch=batch, indices=chunk) for chunk in chunks)

    def _write(self, batch: str, jobs: Sequence[Job], ranks: Mapping[int, int]) -> None:
        specs, records = {}, {}
        for job in jobs:
            fields = to_fields(job)
            specs[job.index] = _encode(fields.pop("spec"))
            if job.index in ranks:
                fields.update(place="backlog", epoch=0, rank=ranks[job.index])
                fields.update(last=len(job.stages) - 1, target=job.spec.options.get("target", ""))
            records[job.index] = _encode(fields)
        with self.redis.pipeline() as pipe:
            pipe.hset(batch_key(batch, ":specs"), mapping=specs)
            pipe.hset(batch_key(batch, ":jobs"), mapping=records)
            if queued := [job.index for job in jobs if job.index in ranks]:
                pipe.rpush(batch_key(batch, ":backlog"), *queued)
            for part in _PARTS:
                pipe.expire(batch_key(batch, part), _UNOPENED_SECONDS)
            pipe.execute()


def _chunks(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    return (items[start : start + CHUNK] for start in range(0, len(items), CHUNK))


def _encode(fields: Any) -> str:
    # Unescaped, because Lua's decoder refuses the lone surrogates of undecodable file names.
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
