"""The three kinds of farm behind one interface: a shared broker, a private Redis, and no Redis."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

from graphkiln.runtime.errors import GraphKilnError, RequestError, UnreachableError
from graphkiln.store import Store, open_store, upkeep
from graphkiln.tasks import roster
from graphkiln.tasks.broker import Broker
from graphkiln.tasks.delivery import deliver
from graphkiln.tasks.jobs import Job, Ledger, Summary
from graphkiln.tasks.queues import queue_prefix
from graphkiln.tasks.records import Records
from graphkiln.tasks.report import Document, status_document
from graphkiln.workers.file_records import FileRecords
from graphkiln.workers.private_redis import StartError, find_server, is_free, private_redis

Watcher = Callable[[Summary, str | None], object]
"""Hears of a batch's progress, and why it is held up if it is."""

INSTALL_REDIS = "Install redis-server (apt, Homebrew or conda-forge), or set GRAPHKILN_BROKER."
_PATIENCE_SECONDS = 120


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
        newest = self.ledger.batches(1) if batch == "latest" else []
        return newest[0].id if newest else self.ledger.summary(batch).id

    def status(self, batch: str, folder: Path | None = None) -> Document:
        """Return the status document. A `folder` receives it too, with the models built so far."""
        summary, jobs = self.ledger.summary(batch), self.ledger.jobs(batch)
        status = status_document(summary, jobs, self.workers())
        if folder is not None:
            deliver(status, jobs, folder, self.store)
        return status

    def start(self, summary: Summary, jobs: Sequence[Job]) -> None:
        from graphkiln.tasks.submission import pin_batch, route_verification

        route_verification(jobs, self.workers() or ())
        pinned = summary.schedule or any(job.state == "queued" for job in jobs)
        if pinned:
            pin_batch(summary.id, jobs, self.store)
        self.records.open_batch(summary, jobs)

    def retry(self, batch: str) -> int:
        from graphkiln.tasks.submission import pin_batch

        jobs = self.ledger.jobs(batch)
        if not any(job.state in ("failed", "cancelled") and job.identity for job in jobs):
            return 0
        count = self.records.retry(batch)
        pin_batch(batch, jobs, self.store)
        return count

    def cancel(self, batch: str) -> int:
        count = self.records.cancel(batch)
        unpin_closed(self.records, self.store)
        return count

    def wait(
        self, batch: str, watcher: Watcher = lambda summary, why: None, timeout: float | None = None
    ) -> Summary:
        """Wait until the batch has ended or the time is up, riding out a restart of Redis."""
        started = answered = time.monotonic()
        summary = self.ledger.summary(batch)
        while summary.finished is None:
            if timeout is not None and time.monotonic() - started >= timeout:
                return summary
            time.sleep(min(0.25, 0.02 + (time.monotonic() - started) / 50))
            try:
                why = self._tend(summary)
                summary, answered = self.ledger.summary(batch), time.monotonic()
            except (redis.ConnectionError, redis.TimeoutError):
                if time.monotonic() - answered > _PATIENCE_SECONDS:
                    raise
                why = "The broker does not answer. Trying again."
            watcher(summary, why)
        unpin_closed(self.records, self.store)
        return summary

    @abstractmethod
    def _tend(self, summary: Summary) -> str | None:
        """Called while we wait for a batch. Return why it is held up, if it is."""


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

    def _tend(self, summary: Summary) -> str | None:
        workers, prefix = self.workers(), queue_prefix(summary.compiler)
        queues = (queue for queue in self.records.depths() if queue.startswith(prefix))
        return next(filter(None, (roster.why_unserved(queue, workers) for queue in queues)), None)


class _OwnFarm(Farm):
    """A farm whose workers are started by whoever submits, and end with them."""

    def __init__(self, store: Store, home: Path) -> None:
        super().__init__(store)
        self._owners = home / "owners"
        self._crew: _Crew | None = None
        with store.folder.reporting():
            self._owners.mkdir(parents=True, exist_ok=True)
        self._cancel_orphans()

    @contextmanager
    def attending(self, batch: str) -> Iterator[None]:
        with tempfile.NamedTemporaryFile(dir=self._owners, prefix=".", delete=False) as owner:
            fcntl.flock(owner, fcntl.LOCK_EX)  # Before it has its name, or it would seem orphaned.
            Path(owner.name).replace(self._owners / batch)
            self._attended = batch
            try:
                yield
            finally:
                if self._crew:
                    self._crew.stop()
                self._attended = self._crew = None
                self._abandon(batch)

    def _tend(self, summary: Summary) -> str | None:
        if not self.attends(summary.id):
            self._cancel_orphans()
        elif self._crew is None:
            self._crew = self._start_crew(summary)
        elif self._crew.has_failed():
            raise GraphKilnError(
                f"The workers stopped unexpectedly: {self._crew.last_words()}",
                hint="Submit again: what was built is kept. `graphkiln doctor` checks the set-up.",
            )
        return None

    @abstractmethod
    def _start_crew(self, summary: Summary) -> "_Crew": ...

    def _cancel_orphans(self) -> None:
        """Cancel the batches whose submitter was killed, which nobody would ever finish."""
        for owner in self._owners.glob("[!.]*"):
            if is_free(owner):
                self._abandon(owner.name)

    def _abandon(self, batch: str) -> None:
        with suppress(RequestError):  # It never came to be.
            if self.ledger.summary(batch).finished is None:
                self.cancel(batch)
        (self._owners / batch).unlink(missing_ok=True)


class PrivateFarm(_OwnFarm):
    records: Records

    def __init__(self, store: Store, home: Path, broker: Broker) -> None:
        self.records = Records(broker)
        super().__init__(store, home)

    def _start_crew(self, summary: Summary) -> "_Crew":
        slots = min(_cores(), summary.total - summary.ended)
        options = ["--concurrency", str(max(1, slots)), "--parent", str(os.getpid())]
        return _Crew(["graphkiln", "worker", *options], GRAPHKILN_BROKER=self.records.broker.url)


class ServerlessFarm(_OwnFarm):
    records: FileRecords
    note = "No redis-server is on PATH, so the stages run in local processes, without Celery."

    def __init__(self, store: Store, home: Path) -> None:
        self.records = FileRecords(home / "batches")
        super().__init__(store, home)

    def _start_crew(self, summary: Summary) -> "_Crew":
        arguments = [str(self.records.root), summary.id, str(_cores()), str(os.getpid())]
        return _Crew(["graphkiln.workers.serverless", *arguments])


class _Crew:
    """The process that does a batch's work for an `_OwnFarm`."""

    def __init__(self, module: Sequence[str], **environment: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", *module],  # -P: the user's files must not shadow modules.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **environment},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def has_failed(self) -> bool:
        return bool(self._process.poll())

    def last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"exit status {self._process.returncode}"

    def stop(self) -> None:
        self._process.send_signal(signal.SIGQUIT)
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._log.close()


@contextmanager
def open_farm() -> Iterator[Farm]:
    """Open the farm that the environment names, or else this machine's own."""
    store, broker = open_store(), Broker.from_environment()
    # A store may be shared by machines, which cannot share a socket.
    home = store.folder.root / "farms" / socket.gethostname()
    with ExitStack() as stack:
        if broker:
            stack.enter_context(broker.reporting())
            farm = SharedFarm(store, broker)
            farm.records.redis.ping()
            yield farm
        elif server := find_server():
            broker = _enter_private_redis(stack, server, home / "redis", store)
            stack.enter_context(broker.reporting())
            yield PrivateFarm(store, home / "redis", broker)
        else:
            yield ServerlessFarm(store, home / "files")


def redis_records(farm: Farm) -> Records:
    """Return the farm's records, for what cannot be done without Redis."""
    if not isinstance(farm.records, Records):
        raise UnreachableError("Workers and schedules need Redis.", hint=INSTALL_REDIS)
    return farm.records


def unpin_closed(records: Records | FileRecords, store: Store) -> None:
    """Let the store collect what ended batches used. A schedule sees to its own."""
    for batch in records.take_closed():
        with suppress(RequestError):  # Its records have expired already.
            if records.summary(batch).schedule:
                continue
        upkeep.unpin(store, f"batch-{batch}")


def _enter_private_redis(stack: ExitStack, server: str, folder: Path, store: Store) -> Broker:
    try:
        with store.folder.reporting():
            return Broker(f"unix://{stack.enter_context(private_redis(server, folder))}")
    except StartError as error:
        raise UnreachableError(
            f"The private Redis did not start: {error}",
            hint=f"Redis 6.2 or newer is needed. Removing {folder} loses only the records of "
            "batches and schedules.",
        ) from None


def _cores() -> int:
    from graphkiln.runtime.cpu import usable_cores

    return usable_cores()
