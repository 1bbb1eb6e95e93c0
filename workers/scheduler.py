"""`graphkiln scheduler`: RedBeat says when a schedule is due, and this process submits its run.

It reads the manifests and models itself, so workers need no access to them. Firing is a
transaction on the schedule, so several schedulers need no leader, and none waits to take over.
"""

import logging
import socket
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from celery.schedules import schedstate, schedule
from redbeat import RedBeatScheduler, RedBeatSchedulerEntry

from graphkiln.pipeline.fingerprint import compiler_fingerprint, compiler_has_changed
from graphkiln.runtime.errors import RequestError
from graphkiln.tasks import roster
from graphkiln.tasks.app import create_app
from graphkiln.tasks.broker import PREFIX
from graphkiln.tasks.cron import Cron
from graphkiln.tasks.schedules import Schedule, Schedules
from graphkiln.workers.farm import Farm, redis_records
from graphkiln.workers.runs import Runs
from graphkiln.workers.service import Service, restart

_TICK_SECONDS = 0.5
_RETRY_SECONDS = 5

_log = logging.getLogger(__name__)


class _Times(schedule):  # type: ignore[misc]
    """A `Cron` as Celery wants it. It is an interval only so that RedBeat can store it."""

    def __init__(self, cron: Cron, app: Any) -> None:
        super().__init__(timedelta(days=1), app=app)
        self._cron = cron

    def remaining_estimate(self, last_run_at: datetime) -> timedelta:
        return timedelta(seconds=self._cron.next_after(last_run_at.timestamp()) - time.time())

    def is_due(self, last_run_at: datetime) -> Any:
        return schedstate(self.remaining_estimate(last_run_at) <= timedelta(0), _TICK_SECONDS)


class _Entry(RedBeatSchedulerEntry):  # type: ignore[misc]
    def __init__(self, *, kwargs: dict[str, str], app: Any, **fields: Any) -> None:
        fields["schedule"] = _Times(Cron(**kwargs), app)
        super().__init__(kwargs=kwargs, app=app, **fields)


class _Beat(RedBeatScheduler):  # type: ignore[misc]
    Entry = _Entry

    def __init__(self, app: Any, schedules: Schedules) -> None:
        super().__init__(app, lazy=True)
        self._schedules = schedules

    def follow(self, wanted: list[Schedule]) -> None:
        """Make RedBeat's entries match the schedules."""
        stored = set(self.app.redbeat_redis.zrange(self.app.redbeat_conf.schedule_key, 0, -1))
        for one in wanted:
            if not one.paused:
                since = datetime.fromtimestamp(one.last_due, UTC)
                name = f"{one.name} {one.cron} {one.zone}"  # A changed schedule is a new entry.
                entry = _Entry(name=name, kwargs=vars(one.times), app=self.app, last_run_at=since)
                if entry.key not in stored:
                    entry.save()
                stored.discard(entry.key)
        for key in stored:
            with suppress(KeyError):
                _Entry.from_key(key, app=self.app).delete()

    def maybe_due(self, entry: Any, **unused: Any) -> float:
        # Beat advances an entry and then sends, which loses the run if it dies in between.
        if entry.is_due().is_due:
            now = time.time()
            with suppress(RequestError):  # It has just been removed.
                self._schedules.fire(entry.name.split()[0], now)
            entry.next(last_run_at=datetime.fromtimestamp(now, UTC))
        return _TICK_SECONDS

    @property
    def _maybe_due_kwargs(self) -> dict[str, Any]:
        return {}  # It needs no producer.


def run_scheduler(farm: Farm) -> None:
    records, runs = redis_records(farm), Runs(farm)
    service = Service(records.broker)
    app = create_app(records.broker)
    app.conf.update(
        redbeat_redis_url=records.broker.shown,
        redbeat_redis_options={},
        redbeat_key_prefix=f"{PREFIX}beat:",
        redbeat_lock_key=None,
        beat_max_loop_interval=1,
    )
    app.redbeat_redis = records.redis  # It would otherwise connect for itself, without our TLS.
    beat = _Beat(app, runs.schedules)
    threads: dict[str, threading.Thread] = {}

    def advance(name: str) -> None:
        with suppress(RequestError), service.enduring():
            runs.advance(name)
            return
        time.sleep(_RETRY_SECONDS)

    _log.info("The scheduler is ready: compiler %.12s", compiler_fingerprint())
    while not service.signals:
        threads = {name: thread for name, thread in threads.items() if thread.is_alive()}
        if not threads and compiler_has_changed():
            _log.info("The compiler's files have changed. Starting afresh.")
            restart()
        with service.enduring():
            roster.announce_scheduler(records, socket.gethostname())
            beat.follow(runs.schedules.all())
            beat.tick()
            for one in runs.schedules.all():
                if one.name not in threads and runs.needs_attention(one):
                    # Reading a large model must not hold up the other schedules.
                    threads[one.name] = threading.Thread(
                        target=advance, args=[one.name], daemon=True
                    )
                    threads[one.name].start()
        time.sleep(_TICK_SECONDS)
    for thread in threads.values():
        thread.join(_RETRY_SECONDS)  # Another scheduler takes over whatever is left.
