"""What commands ask of a farm, and the usual kind: one with a broker and workers of its own."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import redis

from graphkiln.runtime.errors import RequestError, UnreachableError
from graphkiln.store import Store, open_store, pins
from graphkiln.tasks.records import retention, roster
from graphkiln.tasks.records.broker import Broker, is_busy, is_passing, wait_out
from graphkiln.tasks.records.durability import await_durable
from graphkiln.tasks.records.files import FileRecords
from graphkiln.tasks.records.jobs import Job, Ledger, Summary
from graphkiln.tasks.records.writer import Records
from graphkiln.tasks.reports.delivery import deliver
from graphkiln.tasks.reports.documents import Document, overview_document, status_document

if TYPE_CHECKING:
    from graphkiln.tasks.manifest.expansion import Expansion

Watcher = Callable[[Summary, str | None], object]
"""Hears of a batch's progress, and why it is held up if it is."""

INSTALL_REDIS = "Install redis-server (apt, Homebrew or conda-forge), or set GRAPHKILN_BROKER."
_PATIENCE_SECONDS = 120
_BUSY_SECONDS = 30  # For which any command waits for a Redis that is loading or running a script.


class Farm(ABC):
    records: Records | FileRecords
    note: str | None = None
    is_shared = False  # Its workers run whether or not anybody waits.

    def __init__(self, store: Store) -> None:
        self.store = store
        self._attended: str | None = None

    @property
    def ledger(self) -> Ledger:
        return self.records

    @abstractmethod
    @contextmanager
    def attending(self, batch: str) -> Iterator[None]:
        """Wraps the starting of a batch and the wait for it."""

    def attends(self, batch: str) -> bool:
        """Say whether the batch runs only for as long as this process waits for it."""
        return batch == self._attended

    def workers(self) -> list[roster.Worker] | None:
        """Return the workers, or None if the farm starts its own."""
        return None

    def find(self, batch: str) -> str:
        """Return a batch's id. `latest` stands for the newest."""
        if batch != "latest":
            return self.ledger.summary(batch).id
        if newest := self.ledger.batches(1):
            return newest[0].id
        raise RequestError(
            "No batch has been submitted here, or its records have expired.",
            hint="`graphkiln submit MANIFEST` starts one. GRAPHKILN_BROKER chooses the farm.",
        )

    def status(self, batch: str, folder: Path | None = None) -> Document:
        """Return the status document. A `folder` receives it too, with the models built so far."""
        summary, jobs = self.ledger.summary(batch), self.ledger.jobs(batch)
        status = status_document(summary, jobs, self.workers())
        if folder is not None:
            deliver(status, jobs, folder, self.store)
        return status

    def overview(self, batch: str) -> Document:
        """Return the status document with only some jobs, which is quick on a large batch."""
        summary = self.ledger.summary(batch)
        waiting = self._why_waiting(summary) if summary.counts["queued"] else []
        return overview_document(summary, self.ledger.highlights(batch), waiting)

    def prepare(
        self,
        batch: str,
        expansion: "Expansion",
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> list[Job]:
        """Capture a batch's sources and ask the cache. What the jobs refer to is pinned."""
        from graphkiln.tasks.submission import prepare_jobs

        def capture_and_pin() -> list[Job]:
            jobs = prepare_jobs(expansion, self.store, progress)
            retention.pin_running(batch, jobs, self.store)
            retention.check_stored(jobs, self.store)
            return jobs

        return pins.run_held(self.store, capture_and_pin)

    def start(self, summary: Summary, jobs: Sequence[Job]) -> None:
        """Record a batch whose jobs `prepare` has returned."""
        try:
            self.records.open_batch(summary, jobs)
            self._await_durable()
            self._check_recorded(summary.id)
        except BaseException:
            retention.give_up(summary.id, jobs, self.store)
            raise
        if not any(job.state == "queued" for job in jobs):
            pin_closed(self.records, self.store)

    def retry(self, batch: str) -> int:
        """Run the failed and cancelled jobs again, and any that wait for a compiler now gone."""
        moved = self.adopt(batch) if self._is_stranded(self.ledger.summary(batch)) else 0
        if count := self.records.retry(batch):
            _repin(batch, self.records, self.store)
        self._await_durable()
        return moved + count

    def adopt(self, batch: str) -> int:
        """Move a batch to our compiler. Return how many unfinished jobs start over."""
        from graphkiln.pipeline.fingerprint import compiler_fingerprint
        from graphkiln.tasks.execution import request_of

        left = [job for job in self.ledger.jobs(batch) if job.state != "succeeded" and job.identity]
        if not left:
            return 0
        identities = {job.index: request_of(job.spec).cache_key for job in left}
        moved = self.records.adopt(batch, compiler_fingerprint(), identities)
        _repin(batch, self.records, self.store)
        return moved

    def cancel(self, batch: str) -> int:
        count = self.records.cancel(batch)
        pin_closed(self.records, self.store)
        self._await_durable()
        return count

    def wait(
        self, batch: str, watcher: Watcher = lambda summary, why: None, timeout: float | None = None
    ) -> Summary:
        """Wait until the batch has ended or the time is up, riding out Redis's absences."""
        started = due = time.monotonic()
        end = math.inf if timeout is None else started + timeout
        summary, why = wait_out(partial(self.ledger.summary, batch), _PATIENCE_SECONDS), None
        answered = time.monotonic()
        while summary.finished is None:
            if time.monotonic() >= end:
                return summary
            try:
                if time.monotonic() >= due:
                    why, due = self._tend(summary), time.monotonic() + 1
                time.sleep(min(0.2, 0.02 + (time.monotonic() - started) / 20))
                summary, answered = self.ledger.summary(batch), time.monotonic()
            except redis.RedisError as error:
                if not is_passing(error) or time.monotonic() - answered > _PATIENCE_SECONDS:
                    raise
                why = "The broker does not answer. Trying again."
                time.sleep(0.2)
            watcher(summary, why)
        if not self.is_shared:  # Or its workers see to it.
            pin_closed(self.records, self.store)
        return summary

    def _await_durable(self) -> None:
        """Wait until a power cut or a fail-over cannot undo what has been recorded."""
        if isinstance(self.records, Records):
            await_durable(self.records.redis)

    def _check_recorded(self, batch: str) -> None:
        """Redis may have been replaced while we waited for its disk and its replicas."""
        try:
            self.ledger.summary(batch)
        except RequestError:
            message = "The broker restarted or failed over, and lost the batch before it was safe."
            raise UnreachableError(message, hint="Submit again.") from None

    def _is_stranded(self, summary: Summary) -> bool:
        """Say whether the batch needs a compiler that neither we nor any worker has."""
        from graphkiln.pipeline.fingerprint import compiler_fingerprint

        workers = self.workers() or ()
        return summary.compiler not in {compiler_fingerprint(), *(w.compiler for w in workers)}

    def _why_waiting(self, summary: Summary) -> list[str]:
        return []

    @abstractmethod
    def _tend(self, summary: Summary) -> str | None:
        """Called each second while we wait for a batch. Return why it is held up, if it is."""


class SharedFarm(Farm):
    records: Records
    is_shared = True

    def __init__(self, store: Store, broker: Broker) -> None:
        super().__init__(store)
        self.records = Records(broker)

    @contextmanager
    def attending(self, batch: str) -> Iterator[None]:
        yield

    def workers(self) -> list[roster.Worker]:
        return roster.list_workers(self.records)

    def _why_waiting(self, summary: Summary) -> list[str]:
        return roster.why_held_up(self.records, summary)

    def _tend(self, summary: Summary) -> str | None:
        return next(iter(self._why_waiting(summary)), None)


@contextmanager
def open_farm() -> Iterator[Farm]:
    """Open the farm that the environment names, or else this machine's own."""
    store, broker = open_store(), Broker.from_environment()
    if broker is None:
        from graphkiln.farm.own_farms import open_own_farm  # It builds on this module.

        with open_own_farm(store) as farm:
            yield farm
        return
    with broker.reporting():
        farm = SharedFarm(store, broker)
        wait_out(farm.records.check_format, _BUSY_SECONDS, is_busy)
        yield farm


def redis_records(farm: Farm) -> Records:
    """Return the farm's records, for what cannot be done without Redis."""
    if not isinstance(farm.records, Records):
        raise UnreachableError("Workers and schedules need Redis.", hint=INSTALL_REDIS)
    return farm.records


def pin_closed(records: Records | FileRecords, store: Store) -> None:
    """Make the pins of batches that have ended last just as long as their records."""
    for batch in records.take_closed():
        try:
            _repin(batch, records, store)
        except UnreachableError:  # The store is full or away. Its first pin holds until next time.
            records.put_closed(batch)


def _repin(batch: str, records: Records | FileRecords, store: Store) -> None:
    """Make a batch's pin fit its state, again if it ends or is retried meanwhile."""
    try:
        while True:
            seconds, jobs = records.seconds_kept(batch), records.jobs(batch)
            if seconds is None:
                retention.pin_running(batch, jobs, store)
            else:
                retention.pin_ended(batch, jobs, seconds, store)
            if (records.seconds_kept(batch) is None) == (seconds is None):
                return
    except RequestError:  # Its records have expired.
        retention.unpin(batch, store)
