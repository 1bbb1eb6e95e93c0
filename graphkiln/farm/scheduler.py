"""`graphkiln scheduler`: it fires each schedule by Redis's clock, and submits its run.

It reads the manifests and models itself, so workers need no access to them. Firing is a
transaction on the schedule, so several schedulers need no leader, and none waits to take over.
"""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import redis

from graphkiln.farm.base import Farm
from graphkiln.farm.runs import Runs
from graphkiln.farm.service import Service, restart
from graphkiln.pipeline.fingerprint import compiler_fingerprint, compiler_has_changed
from graphkiln.runtime.errors import GraphKilnError
from graphkiln.tasks.records import roster
from graphkiln.tasks.records.broker import PREFIX
from graphkiln.tasks.schedules.changes import is_due
from graphkiln.tasks.schedules.copies import pinned_releases
from graphkiln.tasks.schedules.records import Schedule, not_confirmed

_TICK_SECONDS = 0.5
_RETRY_SECONDS = 5
_RECOVERY_SECONDS = 30
_WATCH_SECONDS = 60
_SERVED = f"{PREFIX}served"  # Missing from a Redis that has lost its data.

_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, farm: Farm) -> None:
        self._records, self._runs = farm.redis_records, Runs(farm, remembers=True)
        self._schedules = self._runs.schedules
        self._service = Service(self._records.broker)
        self._threads: dict[str, threading.Thread] = {}
        self._seen: dict[str, Schedule] = {}
        self._troubles: dict[tuple[str, str], str] = {}
        self._recovery_due = 0.0
        self._watched: dict[str, float] = {}

    def run(self) -> None:
        _log.info("The scheduler is ready: compiler %.12s", compiler_fingerprint())
        while not self._service.signals:
            self._threads = {name: one for name, one in self._threads.items() if one.is_alive()}
            if not self._threads and compiler_has_changed():
                _log.info("The compiler's files have changed. Starting afresh.")
                restart()
            with self._service.surviving_outages():
                roster.announce_scheduler(self._records, socket.gethostname())
                self._repair_changed()
                for schedule in self._schedules.all():
                    with self._isolating(schedule.name, "firing"):
                        self._fire(schedule)
                for schedule in self._schedules.all():
                    with self._isolating(schedule.name, "watching"):
                        self._start_advancing(schedule)
            time.sleep(_TICK_SECONDS)
        for thread in self._threads.values():
            thread.join(_RETRY_SECONDS)  # Another scheduler takes over whatever is left.

    def _repair_changed(self) -> None:
        """Learn the key of each schedule that has changed, and restore those that have vanished."""
        present = {schedule.name: schedule for schedule in self._schedules.all()}
        names = {name for name in present | self._seen if present.get(name) != self._seen.get(name)}
        is_new = self._records.redis.set(_SERVED, 1, nx=True)
        if is_new or time.monotonic() > self._recovery_due:
            names |= self._schedules.names()
            self._recovery_due = time.monotonic() + _RECOVERY_SECONDS
        self._seen = present
        pinned = pinned_releases(self._runs.farm.store) if names else set()
        for name in sorted(names):
            with self._isolating(name, "copying"):
                self._schedules.repair(name, pinned)

    def _fire(self, schedule: Schedule) -> None:
        name, now = schedule.name, self._schedules.now()
        if schedule.unconfirmed:
            raise not_confirmed(schedule)
        if is_due(schedule, now):
            self._schedules.fire(name, now)

    def _start_advancing(self, schedule: Schedule) -> None:
        name, now = schedule.name, time.monotonic()
        is_running = schedule.run is not None and not schedule.unconfirmed
        needs_watching = is_running and now - self._watched.setdefault(name, now) > _WATCH_SECONDS
        if name not in self._threads and (needs_watching or self._runs.can_advance(schedule)):
            self._watched[name] = now
            # Reading a large model must not hold up the other schedules.
            self._threads[name] = threading.Thread(target=self._advance, args=[name], daemon=True)
            self._threads[name].start()

    def _advance(self, name: str) -> None:
        with self._service.surviving_outages(name), self._isolating(name, "running"):
            self._runs.advance(name)
            self._runs.watch(name)
            return
        time.sleep(_RETRY_SECONDS)

    @contextmanager
    def _isolating(self, name: str, work: str) -> Iterator[None]:
        """Keep one schedule's trouble from the others, and log it once."""
        try:
            yield
        except redis.RedisError:
            self._recovery_due = 0
            raise
        except Exception as error:
            trouble = " ".join(str(error).split())
            if self._troubles.get((name, work)) != trouble:
                _log.error("%s: %s", name, trouble, exc_info=not isinstance(error, GraphKilnError))
            self._troubles[name, work] = trouble
        else:
            self._troubles.pop((name, work), None)
