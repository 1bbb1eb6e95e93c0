"""The Celery worker proper, with one slot in each process of its pool."""

import ctypes
import math
import mmap
import os
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import billiard
import redis
from celery import signals
from celery.exceptions import SecurityWarning
from celery.worker import state
from celery.worker.autoscale import Autoscaler

from graphkiln.farm.service import configure_log
from graphkiln.store import open_store
from graphkiln.tasks.app import (
    App,
    celery_settings,
    define_stage_tasks,
    may_use_channels,
    send_chains,
)
from graphkiln.tasks.records.broker import Broker, retrying
from graphkiln.tasks.records.ledger import RedisLedger
from graphkiln.tasks.records.writer import Records
from graphkiln.workers import processes
from graphkiln.workers.isolation import Limits, Sandbox, preload_compiler
from graphkiln.workers.slot import Slot

_IDLE_SECONDS_BEFORE_SHRINKING = 10
_SLOT_START_SECONDS = 120  # A spawned process imports the compiler for itself.


@dataclass(frozen=True)
class Settings:
    name: str
    stages: Sequence[str]
    most_slots: int
    least_slots: int
    limits: Limits  # Its memory is also what all slots together may plan to use.
    quiet: bool


class Gauges(ctypes.Structure):
    """What Celery's processes tell their supervisor, in shared memory."""

    _fields_ = (("ready", ctypes.c_bool), ("slots", ctypes.c_int), ("active", ctypes.c_double))

    @classmethod
    def shared(cls) -> "Gauges":
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))


class _WorkerApp(App):
    """A spawned pool process, as on macOS, inherits nothing but this class and its settings."""

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        define_stage_tasks(self, lambda job, stage, epoch: self._slot.attempt(job, stage, epoch))
        signals.worker_process_init.connect(self._start_slot, weak=False)
        signals.setup_logging.connect(lambda **_: None, weak=False)  # We set it up ourselves.

    def _start_slot(self, **_: Any) -> None:
        broker, settings, parent = self.conf["graphkiln_slot"]
        processes.die_with(parent)
        configure_log(settings.quiet)
        preload_compiler()
        records = Records(broker, partial(send_chains, self))
        sandbox = Sandbox(open_store(), settings.name, settings.limits)
        self._slot = Slot(records, sandbox, settings.name, settings.limits.memory)


def run_celery(broker: Broker, settings: Settings, queues: Sequence[str], gauges: Gauges) -> None:
    # The platform's own way. Billiard cannot spawn a process whose start-up code chooses one.
    billiard.set_start_method(None, force=True)
    os.environ["PYTHONSAFEPATH"] = "1"  # The user's files must not shadow a spawned one's modules.
    preload_compiler()
    has_channels = retrying(math.inf)(may_use_channels, broker)
    own_settings = {
        "graphkiln_slot": (broker, settings, os.getpid()),
        "worker_enable_remote_control": has_channels,
        "worker_proc_alive_timeout": _SLOT_START_SECONDS,
    }
    app = _WorkerApp(changes=celery_settings(broker) | own_settings)

    def on_message(**_: Any) -> None:
        gauges.active = time.monotonic()

    def on_ready(**_: Any) -> None:
        gauges.slots, gauges.active, gauges.ready = settings.least_slots, time.monotonic(), True

    signals.task_received.connect(on_message, weak=False)
    signals.worker_ready.connect(on_ready, weak=False)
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
        autoscaler_cls=partial(_DepthAutoscaler, RedisLedger(broker), queues, gauges),
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=not has_channels,
        quiet=True,
    ).start()


class _DepthAutoscaler(Autoscaler):  # type: ignore[misc]
    """Celery's own sees only the messages that this worker has taken."""

    def __init__(
        self, ledger: RedisLedger, queues: Sequence[str], gauges: Gauges, *pool: Any, **more: Any
    ) -> None:
        super().__init__(*pool, keepalive=1, **more)  # It is asked this often.
        self._ledger, self._queues, self._gauges = ledger, queues, gauges
        self._depth, self._measured, self._needed = 0, 0.0, 0.0

    @property
    def qty(self) -> int:
        if time.monotonic() - self._measured > 0.5:
            self._measured = time.monotonic()
            with suppress(redis.RedisError):
                depths = self._ledger.depths()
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
