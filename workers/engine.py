"""The Celery worker proper, with one slot in each process of its pool."""

import ctypes
import mmap
import os
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import redis
from celery import signals
from celery.exceptions import SecurityWarning
from celery.worker import state
from celery.worker.autoscale import Autoscaler

from graphkiln.store import Store
from graphkiln.tasks.app import create_app, define_stage_tasks, send_chains
from graphkiln.tasks.broker import Broker
from graphkiln.tasks.records import Records
from graphkiln.workers import processes
from graphkiln.workers.isolation import Limits, Sandbox, preload_compiler
from graphkiln.workers.slot import Slot

_IDLE_SECONDS_BEFORE_SHRINKING = 10


@dataclass(frozen=True)
class Settings:
    name: str
    stages: Sequence[str]
    most_slots: int
    least_slots: int
    limits: Limits  # Its memory is also what all slots together may plan to use.


class Gauges(ctypes.Structure):
    """What the engine's processes tell their supervisor, in shared memory."""

    _fields_ = (("ready", ctypes.c_bool), ("slots", ctypes.c_int), ("active", ctypes.c_double))

    @classmethod
    def shared(cls) -> "Gauges":
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))


def run_engine(
    broker: Broker, store: Store, settings: Settings, queues: Sequence[str], gauges: Gauges
) -> None:
    preload_compiler()
    app = create_app(broker)
    records = Records(broker, partial(send_chains, app))
    # The pool's processes are forked from this one, so each has its own copy of the slot.
    sandbox = Sandbox(store, settings.name, settings.limits)
    slot = Slot(records, sandbox, settings.name, settings.limits.memory)
    engine = os.getpid()

    def attempt(job: str, stage: int, epoch: int) -> bool:
        gauges.active = time.monotonic()
        return slot.attempt(job, stage, epoch)

    def on_ready(**_: Any) -> None:
        gauges.slots, gauges.active, gauges.ready = settings.least_slots, time.monotonic(), True

    define_stage_tasks(app, attempt)
    signals.worker_ready.connect(on_ready, weak=False)
    signals.worker_process_init.connect(lambda **_: processes.die_with(engine), weak=False)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # The supervisor has set it up.
    # The warning is about root and pickle, which is not accepted.
    warnings.simplefilter("ignore", SecurityWarning)
    scales = settings.least_slots < settings.most_slots
    app.set_current()
    app.Worker(
        hostname=settings.name,
        queues=list(queues),
        pool_cls="prefork",
        concurrency=settings.most_slots,
        autoscale=(settings.most_slots, settings.least_slots) if scales else None,
        autoscaler_cls=partial(_DepthAutoscaler, records, queues, gauges),
        without_mingle=True,
        without_gossip=True,
        quiet=True,
    ).start()


class _DepthAutoscaler(Autoscaler):  # type: ignore[misc]
    """Celery's own sees only the messages that this worker has taken."""

    def __init__(
        self, records: Records, queues: Sequence[str], gauges: Gauges, *pool: Any, **more: Any
    ) -> None:
        super().__init__(*pool, keepalive=1, **more)  # It is asked this often.
        self._records, self._queues, self._gauges = records, queues, gauges
        self._depth, self._measured, self._needed = 0, 0.0, 0.0

    @property
    def qty(self) -> int:
        if time.monotonic() - self._measured > 0.5:
            self._measured = time.monotonic()
            with suppress(redis.RedisError):
                depths = self._records.depths()
                self._depth = sum(depths.get(queue, 0) for queue in self._queues)
        return len(state.reserved_requests) + self._depth

    def maybe_scale(self, req: Any = None) -> None:
        if self.qty >= self.processes:
            self._needed = time.monotonic()
        super().maybe_scale(req)
        self._gauges.slots = self.processes

    def scale_down(self, n: int) -> None:
        if time.monotonic() - self._needed > _IDLE_SECONDS_BEFORE_SHRINKING:
            self._shrink(n)
