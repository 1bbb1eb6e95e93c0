"""`graphkiln worker`: it keeps Celery's worker running, and does the farm's housekeeping."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

import graphkiln
from graphkiln.farm.base import Farm
from graphkiln.farm.runs import Runs
from graphkiln.farm.service import Service, restart
from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.pipeline.fingerprint import compiler_fingerprint, compiler_has_changed
from graphkiln.pipeline.formats.extras import installed_extras
from graphkiln.store import upkeep
from graphkiln.tasks.records import roster
from graphkiln.tasks.records.queues import Worker
from graphkiln.workers import processes
from graphkiln.workers.celery_worker import Gauges, Settings, run_celery
from graphkiln.workers.slot import runnable_targets

_TICK_SECONDS = 0.1
_CHORE_SECONDS = 1
_STUCK_SECONDS = 60
_TRIM_SECONDS = 300

_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, farm: Farm, settings: Settings, copies: int, parent: int | None) -> None:
        """`copies` bounds the local copies of a remote store. The worker ends with `parent`."""
        self._farm, self._copies, self._parent = farm, copies, parent
        self._records, self._runs = farm.redis_records, Runs(farm)
        broker = self._records.broker
        self._service = Service(broker, settings.quiet)
        self._gauges = Gauges.shared()
        self._me = Worker(
            name=settings.name,
            pid=os.getpid(),
            release=graphkiln.__version__,
            compiler=compiler_fingerprint(),
            store=farm.store.shown,
            stages=settings.stages,
            targets=runnable_targets(),
            slots=settings.least_slots,
            memory=settings.limits.memory,
            started=time.time(),
            cpu=cpu_kind(),
            extras=list(installed_extras()),
            exporters=installed_extras(),
        )
        self._run_celery = partial(run_celery, broker, settings, self._me.queues, self._gauges)
        self._celery: int | None = None
        self._slow_chore: threading.Thread | None = None
        self._trimmed = self._unblocked = time.monotonic()

    def run(self) -> None:
        """Work until told to stop. Once drains; twice, or SIGQUIT, hands the jobs back at once."""
        try:
            while True:
                self._gauges.ready = False
                self._celery = processes.fork(self._run_celery)
                self._watch()
                self._end_celery()
                if self._me.draining or self._must_quit():
                    break
                if self._parent and not self._gauges.ready:
                    sys.exit(1)  # The submitter reports why.
                _log.warning("Celery's worker has stopped. Starting it again.")
                time.sleep(1)
        finally:
            self._end_celery()
            with self._service.surviving_outages():
                roster.withdraw(self._records, self._me.name)
        if not self._service.signals and not self._parent:  # It drained for a new compiler.
            restart()
        _log.info("Stopped.")

    def _watch(self) -> None:
        """Do the chores until Celery ends, or must be ended."""
        assert self._celery
        due, greeted = 0.0, False
        while not self._must_quit():
            if os.waitpid(self._celery, os.WNOHANG)[0]:
                self._celery = None
                return
            if self._service.signals and not self._me.draining:
                self._drain("Finishing the running stages. Signal again to stop at once.")
            if self._gauges.ready and not greeted:
                me, due, greeted = self._me, 0.0, True
                _log.info("%s is ready: compiler %.12s, store %s", me.name, me.compiler, me.store)
            if time.monotonic() >= due:
                due = time.monotonic() + _CHORE_SECONDS
                if not self._me.draining and not self._parent and compiler_has_changed():
                    self._drain("The compiler's files have changed. Draining, to start afresh.")
                with self._service.surviving_outages("jobs"):
                    self._recover()
                with self._service.surviving_outages("roster"):
                    self._announce()
                    if self._is_stuck():
                        return
            time.sleep(_TICK_SECONDS)

    def _must_quit(self) -> bool:
        hurried = self._service.signals > (1 if self._gauges.ready else 0)
        return hurried or self._parent not in (None, os.getppid())

    def _drain(self, reason: str) -> None:
        assert self._celery
        _log.info(reason)
        self._me.draining = True
        os.kill(self._celery, signal.SIGTERM)

    def _end_celery(self) -> None:
        if self._celery:
            processes.kill_family(self._celery)
            self._celery = None
        with self._service.surviving_outages("jobs"):
            blame = not self._me.draining and not self._must_quit()
            self._records.release(self._me.name, blame)
        if self._slow_chore:
            self._slow_chore.join()  # A fork must not catch it holding a lock.

    def _recover(self) -> None:
        if self._records.recover():  # One worker at a time wins.
            roster.forget_dead(self._records)
            self._start_slow_chore(self._close_batches)
        if time.monotonic() - self._trimmed > _TRIM_SECONDS:
            self._start_slow_chore(self._trim_copies)

    def _start_slow_chore(self, chore: Callable[[], None]) -> None:
        """The store may be slow, and this worker must not seem dead meanwhile."""
        if not self._slow_chore or not self._slow_chore.is_alive():
            chore = self._service.surviving_outages("store")(chore)
            self._slow_chore = threading.Thread(target=chore)
            self._slow_chore.start()

    def _close_batches(self) -> None:
        self._farm.pin_closed()
        if not self._parent:  # Its submitter concludes its own run.
            self._runs.conclude_unwatched()

    def _trim_copies(self) -> None:
        self._trimmed = time.monotonic()
        if self._farm.store.remote:
            upkeep.collect(self._farm.store.local, self._copies, min_age=_TRIM_SECONDS)

    def _announce(self) -> None:
        if self._gauges.ready:
            self._me.slots = self._gauges.slots
            self._me.trouble = self._service.troubles.get("jobs", "")
            roster.announce(self._records, self._me)

    def _is_stuck(self) -> bool:
        """Celery has been known to stop taking messages after it reconnects."""
        quiet_since = max(self._gauges.active, self._unblocked)
        if not self._gauges.ready or time.monotonic() - quiet_since < _STUCK_SECONDS / 6:
            return False
        offered = self._records.offered().intersection(self._me.queues)
        if not offered or self._records.holds_jobs(self._me.name):
            self._unblocked = time.monotonic()
            return False
        return time.monotonic() - quiet_since > _STUCK_SECONDS
