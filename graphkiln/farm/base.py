"""What commands ask of a farm, whichever kind it is."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from graphkiln.pipeline.fingerprint import compiler_fingerprint
from graphkiln.pipeline.stages import route
from graphkiln.runtime.errors import RequestError, UnreachableError
from graphkiln.store import Store, pins
from graphkiln.tasks.execution import request_of
from graphkiln.tasks.records import retention
from graphkiln.tasks.records.broker import Broker, retrying
from graphkiln.tasks.records.durability import await_durable
from graphkiln.tasks.records.files import FileRecords
from graphkiln.tasks.records.jobs import Job, Summary
from graphkiln.tasks.records.queues import Worker
from graphkiln.tasks.records.writer import Records, Send
from graphkiln.tasks.reports.delivery import Selection, deliver
from graphkiln.tasks.reports.documents import Document, overview_document, status_document

if TYPE_CHECKING:
    from graphkiln.tasks.manifest.expansion import Expansion

Watcher = Callable[[Summary, str | None], None]
"""Hears of a batch's progress, and why it is held up if it is."""

INSTALL_REDIS = "Install redis-server (apt, Homebrew or conda-forge), or set GRAPHKILN_BROKER."
_PATIENCE_SECONDS = 120
_NO_ANSWER = "The broker does not answer. Trying again."


class Farm:
    records: Records | FileRecords
    note: str | None = None
    is_shared = False  # Its workers run whether or not anybody waits.

    def __init__(self, store: Store) -> None:
        self.store = store
        self.owned: str | None = None  # The batch that runs only while this process waits for it.

    @property
    def redis_records(self) -> Records:
        """The records, for what cannot be done without Redis."""
        if not isinstance(self.records, Records):
            raise UnreachableError("Workers and schedules need Redis.", hint=INSTALL_REDIS)
        return self.records

    @contextmanager
    def owning(self, batch: str) -> Iterator[None]:
        """Start a batch and wait for it in this block, where a farm may run workers for it."""
        yield

    def workers(self) -> list[Worker] | None:
        """Return the workers, or None if the farm starts its own."""
        return None

    def find(self, batch: str) -> str:
        """Return a batch's id. `latest` stands for the newest."""
        if batch != "latest":
            return self.records.summary(batch).id
        if newest := self.records.batches(1):
            return newest[0].id
        raise RequestError(
            "No batch has been submitted here, or its records have expired.",
            hint="`graphkiln submit MANIFEST` starts one. GRAPHKILN_BROKER chooses the farm.",
        )

    def status(
        self, batch: str, folder: Path | None = None, selection: Selection | None = None
    ) -> Document:
        """Return the status document. A `folder` receives it too, with the models built so far."""
        summary, jobs = self.records.summary(batch), self.records.jobs(batch)
        status = status_document(summary, jobs, self.workers())
        status, chosen = (selection or Selection()).apply(status, jobs)
        if folder is not None:
            deliver(status, chosen, folder, self.store)
        return status

    def overview(self, batch: str) -> Document:
        """Return the status document with only some jobs, which is quick on a large batch."""
        summary = self.records.summary(batch)
        waits = summary.counts["queued"] or summary.trials_done < summary.trials_asked
        waiting = self._why_waiting(summary) if waits else []
        return overview_document(summary, self.records.highlights(batch), waiting)

    def prepare(
        self,
        batch: str,
        expansion: "Expansion",
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> list[Job]:
        """Capture a batch's sources and ask the cache. What the jobs refer to is pinned."""
        from graphkiln.tasks.submission import prepare_jobs  # It loads ONNX.

        def capture_and_pin() -> list[Job]:
            jobs = prepare_jobs(expansion, self.store, progress, self.workers())
            retention.pin_running(batch, jobs, self.store)
            retention.require([*retention.objects_of(jobs)], self.store)
            return jobs

        return pins.run_held(self.store, capture_and_pin)

    def start(
        self, batch: str, expansion: "Expansion", jobs: list[Job], schedule: str = ""
    ) -> None:
        """Record a batch whose jobs `prepare` has returned."""
        path, compiler = str(expansion.path), compiler_fingerprint()
        summary = Summary(batch, path, compiler, time.time(), expansion.priority, schedule)
        try:
            self.records.open_batch(summary, jobs)
            self._await_durable()
            self._check_recorded(batch)
        except BaseException:
            retention.give_up(batch, jobs, self.store)
            raise
        if not any(job.state == "queued" for job in jobs):
            self.pin_closed()

    def retry(self, batch: str) -> int:
        """Run the failed and cancelled jobs again, and any that wait for a compiler now gone."""
        moved = self.adopt(batch) if self._is_stranded(self.records.summary(batch)) else 0
        if count := self.records.retry(batch):
            self._repin(batch)
        self._await_durable()
        return moved + count

    def adopt(self, batch: str) -> int:
        """Move a batch to our compiler. Return how many unfinished jobs start over."""
        changes = {}
        for job in self.records.jobs(batch):
            if job.state != "succeeded" and job.identity:
                request = request_of(job.spec)
                changes[job.index] = {"identity": request.identity, "stages": route(request)}
        if not changes:
            return 0
        moved = self.records.adopt(batch, compiler_fingerprint(), changes)
        self._repin(batch)
        return moved

    def cancel(self, batch: str) -> int:
        count = self.records.cancel(batch)
        self.pin_closed()
        self._await_durable()
        return count

    def wait(
        self, batch: str, watcher: Watcher = lambda summary, why: None, timeout: float | None = None
    ) -> Summary:
        """Wait until the batch has ended or the time is up, riding out Redis's absences."""
        started = due = time.monotonic()
        end = math.inf if timeout is None else started + timeout
        patiently = retrying(_PATIENCE_SECONDS)
        summary, why = patiently(self.records.summary, batch), None
        patiently.before_sleep = lambda _: watcher(summary, _NO_ANSWER)
        while summary.finished is None:
            for attempt in patiently:
                if time.monotonic() >= end:
                    return summary
                with attempt:
                    if time.monotonic() >= due:
                        why, due = self._check_workers(summary), time.monotonic() + 1
                    time.sleep(min(0.2, 0.02 + (time.monotonic() - started) / 20))
                    summary = self.records.summary(batch)
            watcher(summary, why)
        if not self.is_shared:  # Or its workers see to it.
            self.pin_closed()
        return summary

    def pin_closed(self) -> None:
        """Make the pins of batches that have ended last just as long as their records."""
        for batch in self.records.take_closed():
            try:
                self._repin(batch)
            except UnreachableError:  # The store is full or away. Its first pin still holds.
                self.records.put_closed(batch)

    def _repin(self, batch: str) -> None:
        """Make a batch's pin fit its state, again if it ends or is retried meanwhile."""
        try:
            while True:
                seconds, jobs = self.records.seconds_kept(batch), self.records.jobs(batch)
                if seconds is None:
                    retention.pin_running(batch, jobs, self.store)
                else:
                    retention.pin_ended(batch, jobs, seconds, self.store)
                if (self.records.seconds_kept(batch) is None) == (seconds is None):
                    return
        except RequestError:  # Its records have expired.
            retention.unpin(batch, self.store)

    def _await_durable(self) -> None:
        """Wait until a power cut or a fail-over cannot undo what has been recorded."""
        if isinstance(self.records, Records):
            await_durable(self.records.redis)

    def _check_recorded(self, batch: str) -> None:
        """Redis may have been replaced while we waited for its disk and its replicas."""
        try:
            self.records.summary(batch)
        except RequestError:
            message = "The broker restarted or failed over, and lost the batch before it was safe."
            raise UnreachableError(message, hint="Submit again.") from None

    def _is_stranded(self, summary: Summary) -> bool:
        """Say whether the batch needs a compiler that neither we nor any worker has."""
        workers = self.workers() or ()
        return summary.compiler not in {compiler_fingerprint(), *(w.compiler for w in workers)}

    def _why_waiting(self, summary: Summary) -> list[str]:
        return []

    def _check_workers(self, summary: Summary) -> str | None:
        """Called each second while we wait for a batch. Return why it is held up, if it is."""
        return next(iter(self._why_waiting(summary)), None)


def connect(broker: Broker) -> Records:
    """Return a broker's records, which send their messages through Celery."""

    @cache
    def sender() -> Send:
        from graphkiln.tasks.app import create_app, send_chains  # Many commands need no Celery.

        return partial(send_chains, create_app(broker))

    return Records(broker, lambda chains: sender()(chains))
