"""Farms that need no set-up: their workers are started by whoever submits, and end with them."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from graphkiln.farm.base import Farm, connect
from graphkiln.farm.private_redis import StartError, find_server, is_free, private_redis
from graphkiln.pipeline.stages import follows_build
from graphkiln.runtime.cpu import usable_cores
from graphkiln.runtime.errors import GraphKilnError, RequestError, UnreachableError
from graphkiln.store import Store
from graphkiln.tasks.records import roster
from graphkiln.tasks.records.broker import Broker
from graphkiln.tasks.records.files import FileRecords
from graphkiln.tasks.records.jobs import Summary
from graphkiln.tasks.records.queues import ON_TARGET
from graphkiln.tasks.records.writer import Records


@contextmanager
def open_own_farm(store: Store) -> Iterator[Farm]:
    server = find_server()
    if server is None:
        yield ServerlessFarm(store, _find_home(store, "files"))
        return
    home = _find_home(store, "redis")
    with ExitStack() as stack:
        try:
            with store.folder.reporting():
                broker = Broker(f"unix://{stack.enter_context(private_redis(server, home))}")
        except StartError as error:
            raise UnreachableError(
                f"The private Redis did not start: {error}",
                hint=f"Redis 6.2 or newer is needed. Removing {home} loses only the records of "
                "batches.",
            ) from None
        with broker.reporting():
            yield PrivateFarm(store, home, broker)


def _find_home(store: Store, kind: str) -> Path:
    """Return a folder for this user's records: machines and users may share a store, but no socket.

    The first user of a machine has the plain name, and later ones add their number to it.
    """
    machine = store.folder.root / "farms" / socket.gethostname()
    with store.folder.reporting():
        store.folder.make_folder(str(machine))
        (home := machine / kind).mkdir(mode=0o700, exist_ok=True)
        status = home.stat()
        is_opened_to_us = status.st_mode & 0o022 and os.access(home, os.W_OK)
        if status.st_uid != os.geteuid() and not is_opened_to_us:
            (home := machine / f"{kind}-{os.geteuid()}").mkdir(mode=0o700, exist_ok=True)
    return home


class _OwnFarm(Farm, ABC):
    def __init__(self, store: Store, home: Path) -> None:
        super().__init__(store)
        self._owners = home / "owners"
        self._worker: _WorkerProcess | None = None
        with store.folder.reporting():
            self._owners.mkdir(parents=True, exist_ok=True)
        self._cancel_orphans()

    @contextmanager
    def owning(self, batch: str) -> Iterator[None]:
        with tempfile.NamedTemporaryFile(dir=self._owners, prefix=".", delete=False) as owner:
            fcntl.flock(owner, fcntl.LOCK_EX)  # Before it has its name, or it would seem orphaned.
            Path(owner.name).replace(self._owners / batch)
            self.owned = batch
            try:
                yield
            finally:
                if self._worker:
                    self._worker.stop()
                self.owned = self._worker = None
                self._abandon(batch)

    def _check_workers(self, summary: Summary) -> str | None:
        if summary.id != self.owned:
            self._cancel_orphans()
        elif self._worker is None:
            self._worker = self._start_worker(summary.id, self._slots_for(summary))
        elif self._worker.has_gone():
            raise GraphKilnError(
                f"The workers stopped unexpectedly: {self._worker.output_tail()}",
                hint="Submit again: what was built is kept. `graphkiln doctor` checks the set-up.",
            )
        return None

    def _slots_for(self, summary: Summary) -> int:
        """Return one for each job, unless a search can spread over all the cores."""
        cores, left = usable_cores(), summary.total - summary.ended
        jobs = self.records.jobs(summary.id) if left < cores else ()
        stages = {name for job in jobs if job.state == "queued" for name in job.stages[job.stage :]}
        searches = any(name in ON_TARGET and not follows_build(name) for name in stages)
        return cores if searches else max(1, min(cores, left))

    @abstractmethod
    def _start_worker(self, batch: str, slots: int) -> "_WorkerProcess": ...

    def _cancel_orphans(self) -> None:
        """Cancel the batches whose submitter was killed, which nobody would ever finish."""
        for owner in self._owners.glob("[!.]*"):
            if os.access(owner, os.W_OK) and is_free(owner):
                self._abandon(owner.name)

    def _abandon(self, batch: str) -> None:
        with suppress(RequestError):  # It never came to be.
            if self.records.summary(batch).finished is None:
                self.cancel(batch)
        (self._owners / batch).unlink(missing_ok=True)


class PrivateFarm(_OwnFarm):
    records: Records

    def __init__(self, store: Store, home: Path, broker: Broker) -> None:
        self.records = connect(broker)
        self.records.check_format()
        super().__init__(store, home)

    def _check_workers(self, summary: Summary) -> str | None:
        super()._check_workers(summary)
        if self._worker is None:  # A scheduler's batch needs workers that somebody has started.
            reasons = roster.why_held_up(self.records, summary) if summary.schedule else []
            return next(iter(reasons), None)
        workers = roster.list_workers(self.records)
        if any(w.pid == self._worker.pid and w.compiler != summary.compiler for w in workers):
            raise GraphKilnError(
                f"The compiler has changed since batch {summary.id} was submitted.",
                hint="Submit its manifest again.",
            )
        return None

    def _start_worker(self, batch: str, slots: int) -> "_WorkerProcess":
        broker = {"GRAPHKILN_BROKER": self.records.broker.url, "GRAPHKILN_BROKER_PASSWORD": ""}
        return _WorkerProcess(slots, **broker)


class ServerlessFarm(_OwnFarm):
    records: FileRecords
    note = "No redis-server is on PATH, so the stages run in local processes, without Celery."

    def __init__(self, store: Store, home: Path) -> None:
        self.records = FileRecords(home / "batches")
        super().__init__(store, home)

    def _start_worker(self, batch: str, slots: int) -> "_WorkerProcess":
        return _WorkerProcess(slots, "--batch", str(self.records.root / batch))


class _WorkerProcess(subprocess.Popen[bytes]):
    """The `graphkiln worker` that an `_OwnFarm` starts for a batch."""

    def __init__(self, slots: int, *flags: str, **environment: str) -> None:
        command = ["graphkiln", "worker", f"-c{slots}", f"--parent={os.getpid()}", *flags]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        super().__init__(
            [sys.executable, "-P", "-m", *command],  # -P: no user's file may shadow a module.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **environment},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def has_gone(self) -> bool:
        """Say whether it had ended already when last asked: it may just have finished the batch."""
        gone = self.returncode is not None
        self.poll()
        return gone

    def output_tail(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"exit status {self.returncode}"

    def stop(self) -> None:
        self.send_signal(signal.SIGQUIT)
        try:
            self.wait(10)
        except subprocess.TimeoutExpired:
            self.kill()
            self.wait()
        self._log.close()
