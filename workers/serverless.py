"""Running one batch without Redis: the same isolated stages, handed out by a plain loop."""

import signal
import sys
import time
from collections import Counter, deque
from itertools import islice
from multiprocessing.connection import wait
from pathlib import Path

from graphkiln.store import open_store
from graphkiln.tasks.execution import retry_policy
from graphkiln.tasks.records.files import Book, FileRecords
from graphkiln.tasks.records.jobs import Failure, Job
from graphkiln.tasks.records.roster import worker_name
from graphkiln.workers import isolation, processes

_LOOK_AHEAD = 256  # Waiting jobs. It bounds the cost of a turn in a large batch.


class _Loop:
    def __init__(self, book: Book, slots: int) -> None:
        self._book = book
        self._memory = isolation.default_memory()
        self._name = worker_name()
        limits = isolation.Limits(isolation.DEFAULT_STAGE_SECONDS, self._memory)
        self._idle = [isolation.Sandbox(open_store(), self._name, limits) for _ in range(slots)]
        self._busy: dict[isolation.Sandbox, Job] = {}
        self._waiting = deque(book.unfinished)
        self._setbacks: Counter[tuple[int, str]] = Counter()
        self._paused_until: dict[int, float] = {}  # By job.

    def turn(self) -> bool:
        """Start what can start, and collect what has ended. Return whether work is left."""
        while self._idle and (job := self._take_waiting()):
            self._start(self._idle.pop(), job)
        if not self._busy and not self._waiting:
            return False
        ended = wait([sandbox.pipe for sandbox in self._busy], isolation.POLL_SECONDS)
        for sandbox, job in list(self._busy.items()):
            if (sandbox.pipe in ended or sandbox.needs_a_look) and (report := sandbox.poll(0)):
                self._record(job, report)
                if job.state == "running":
                    self._start(sandbox, job)
                else:
                    del self._busy[sandbox]
                    self._idle.append(sandbox)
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
        job.state, job.worker, job.started = "running", self._name, job.started or time.time()
        self._busy[sandbox] = job
        sandbox.start(job.stage, job.spec, job.output or job.spec.source)

    def _record(self, job: Job, report: isolation.Report) -> None:
        self._book.events[job.index].append(report.event)
        outcome = report.outcome
        if isinstance(outcome, Failure):
            policy = retry_policy(outcome)
            self._setbacks[job.index, outcome.kind] += 1
            if self._setbacks[job.index, outcome.kind] >= policy.tries:
                self._book.finish(job, "failed", policy.failure)
                return
            job.attempts += 1
            if outcome.kind == "damage":
                job.stage, job.output = 0, None
            if policy.pause:
                job.state = "queued"
                self._paused_until[job.index] = time.monotonic() + policy.pause
                self._waiting.appendleft(job)
            return
        vars(job).update(outcome.changes)
        if outcome.last:
            self._book.finish(job, "succeeded")
        else:
            job.stage += 1


def main(root: str, batch: str, slots: str, parent: str) -> None:
    processes.die_with(int(parent))
    signal.signal(signal.SIGQUIT, lambda number, frame: sys.exit())
    isolation.preload_compiler()
    records = FileRecords(Path(root))
    with records.editing(batch) as book:
        loop, due = _Loop(book, int(slots)), 0.0
        try:
            while not records.should_stop(batch) and loop.turn():
                if (now := time.monotonic()) >= due:
                    records.save(book)
                    due = now + max(0.2, 20 * (time.monotonic() - now))  # A twentieth of our time.
        finally:
            loop.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
