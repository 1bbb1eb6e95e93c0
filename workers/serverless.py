"""Running one batch without Redis: the same isolated stages, handed out by a plain loop."""

import signal
import sys
import time
from collections import deque
from itertools import islice
from multiprocessing.connection import wait
from pathlib import Path

from graphkiln.store import open_store
from graphkiln.tasks.records import rules
from graphkiln.tasks.records.files import BatchRecord, FileRecords
from graphkiln.tasks.records.jobs import Failure, Job
from graphkiln.tasks.records.roster import worker_name
from graphkiln.workers import isolation, processes

_LOOK_AHEAD = 256  # Waiting jobs. It bounds the cost of a turn in a large batch.


class _Loop:
    def __init__(self, record: BatchRecord, slots: int, limits: isolation.Limits) -> None:
        self._batch, self._memory, self._name = record, limits.memory, worker_name()
        self._idle = [isolation.Sandbox(open_store(), self._name, limits) for _ in range(slots)]
        self._busy: dict[isolation.Sandbox, Job] = {}
        self._waiting = deque(job for job in record.jobs if job.state == "queued")
        self._paused_until: dict[int, float] = {}  # By job.

    def turn(self) -> bool:
        """Start what can start, and collect what has ended. Return whether work is left."""
        while self._idle and (job := self._take_waiting()):
            self._start(self._idle.pop(), job)
        if not self._busy and not self._waiting:
            return False
        ended = wait([sandbox.pipe for sandbox in self._busy], isolation.POLL_SECONDS)
        for sandbox in list(self._busy):
            if (sandbox.pipe in ended or sandbox.is_due_for_poll) and (report := sandbox.poll(0)):
                self._idle.append(sandbox)
                self._record(self._busy.pop(sandbox), report)
        return True

    def close(self) -> None:
        for sandbox in (*self._idle, *self._busy):
            sandbox.close()

    def _take_waiting(self) -> Job | None:
        for place, job in enumerate(islice(self._waiting, _LOOK_AHEAD)):
            if self._may_start(job):
                del self._waiting[place]
                return job
        return None

    def _may_start(self, job: Job) -> bool:
        if time.monotonic() < self._paused_until.get(job.index, 0):
            return False
        others = self._busy.values()
        fits = not others or job.memory + sum(other.memory for other in others) <= self._memory
        return fits and all(other.identity != job.identity for other in others)

    def _start(self, sandbox: isolation.Sandbox, job: Job) -> None:
        rules.apply("start", job, self._batch.events[job.index])
        job.worker, self._busy[sandbox] = self._name, job
        sandbox.start(job.stage_name, job.spec, job.output or job.spec.source)

    def _record(self, job: Job, report: isolation.Report) -> None:
        timeline, outcome, pause = self._batch.events[job.index], report.outcome, 0.0
        timeline.append(report.event)
        if isinstance(outcome, Failure):
            pause = rules.record_failure(outcome, job, timeline)
        else:
            vars(job).update(outcome.changes)
            rules.apply("succeed" if outcome.last else "advance", job, timeline)
        if job.state == "queued" and pause:
            self._paused_until[job.index] = time.monotonic() + pause
            self._waiting.appendleft(job)
        elif job.state == "queued":  # It keeps its slot, so no identical job starts meanwhile.
            self._start(self._idle.pop(), job)


def run_batch(folder: Path, slots: int, limits: isolation.Limits, parent: int) -> None:
    processes.die_with(parent)
    signal.signal(signal.SIGQUIT, lambda number, frame: sys.exit())
    isolation.preload_compiler()
    records, batch = FileRecords(folder.parent), folder.name
    with records.editing(batch) as record:
        loop, due = _Loop(record, slots, limits), 0.0
        try:
            while not records.should_stop(batch) and loop.turn():
                if (now := time.monotonic()) >= due:
                    records.save(record)
                    due = now + max(0.2, 20 * (time.monotonic() - now))  # A twentieth of our time.
        finally:
            loop.close()
