"""Farms that need no set-up: their workers are started by whoever submits, and end with them."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from graphkiln.farm.client import Farm
from graphkiln.farm.private_redis import StartError, find_server, is_free, private_redis
from graphkiln.runtime.cpu import usable_cores
from graphkiln.runtime.errors import GraphKilnError, RequestError, UnreachableError
from graphkiln.store import Store
from graphkiln.tasks.records import roster
from graphkiln.tasks.records.broker import Broker
from graphkiln.tasks.records.files import FileRecords
from graphkiln.tasks.records.jobs import Summary
from graphkiln.tasks.records.writer import Records


@contextmanager
def open_own_farm(store: Store) -> Iterator[Farm]:
    server = find_server()
    if server is None:
        yield ServerlessFarm(store, _find_home(store, "files"))
        return
    home = _find_home(store, "redis")
    with ExitStack() as stack:
        broker = _enter_private_redis(stack, server, home, store)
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


class _OwnFarm(Farm):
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
        elif self._crew.has_gone():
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
            if os.access(owner, os.W_OK) and is_free(owner):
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
        self.records.check_format()
        super().__init__(store, home)

    def _tend(self, summary: Summary) -> str | None:
        super()._tend(summary)
        if self._crew is None:  # A scheduler's batch needs workers that somebody has started.
            reasons = roster.why_held_up(self.records, summary) if summary.schedule else []
            return next(iter(reasons), None)
        workers = roster.list_workers(self.records)
        if any(w.pid == self._crew.pid and w.compiler != summary.compiler for w in workers):
            raise GraphKilnError(
                f"The compiler has changed since batch {summary.id} was submitted.",
                hint="Submit its manifest again.",
            )
        return None

    def _start_crew(self, summary: Summary) -> "_Crew":
        slots = min(usable_cores(), summary.total - summary.ended)
        options = ["--concurrency", str(max(1, slots)), "--parent", str(os.getpid())]
        broker = {"GRAPHKILN_BROKER": self.records.broker.url, "GRAPHKILN_BROKER_PASSWORD": ""}
        return _Crew(["graphkiln", "worker", *options], **broker)


class ServerlessFarm(_OwnFarm):
    records: FileRecords
    note = "No redis-server is on PATH, so the stages run in local processes, without Celery."

    def __init__(self, store: Store, home: Path) -> None:
        self.records = FileRecords(home / "batches")
        super().__init__(store, home)

    def _start_crew(self, summary: Summary) -> "_Crew":
        arguments = [str(self.records.root), summary.id, str(usable_cores()), str(os.getpid())]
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

    def has_gone(self) -> bool:
        """Say whether it had ended already when last asked: it may just have finished the batch."""
        gone = self._process.returncode is not None
        self._process.poll()
        return gone

    @property
    def pid(self) -> int:
        return self._process.pid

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


def _enter_private_redis(stack: ExitStack, server: str, folder: Path, store: Store) -> Broker:
    try:
        with store.folder.reporting():
            return Broker(f"unix://{stack.enter_context(private_redis(server, folder))}")
    except StartError as error:
        raise UnreachableError(
            f"The private Redis did not start: {error}",
            hint=f"Redis 6.2 or newer is needed. Removing {folder} loses only the records of "
            "batches.",
        ) from None
