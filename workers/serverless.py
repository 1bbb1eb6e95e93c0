"""Running one batch without Redis: the same isolated stages, handed out by a plain loop."""

import signal
import sys
import time
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import islice
from multiprocessing.connection import wait
from pathlib import Path

from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.pipeline.trials import Trial
from graphkiln.store import Key, open_store
from graphkiln.tasks.execution import Suspension
from graphkiln.tasks.records import rules
from graphkiln.tasks.records.files import BatchRecord, FileRecords
from graphkiln.tasks.records.jobs import Event, Failure, Job, Work
from graphkiln.tasks.records.roster import worker_name
from graphkiln.workers import isolation, processes
from graphkiln.workers.slot import runnable_targets

_LOOK_AHEAD = 256  # Waiting tasks. It bounds the cost of a turn in a large batch.


@dataclass(eq=False)
class _Task:
    """A job's present stage, or one of the trials that it waits for."""

    job: Job
    trial: tuple[Key, Trial] | None = None
    not_before: float = 0
    setbacks: dict[str, int] = field(default_factory=dict)  # A trial's.


class _Loop:
    def __init__(self, record: BatchRecord, slots: int, limits: isolation.Limits) -> None:
        self._batch, self._memory, self._name = record, limits.memory, worker_name()
        self._idle = [isolation.Sandbox(open_store(), self._name, limits) for _ in range(slots)]
        self._busy: dict[isolation.Sandbox, _Task] = {}
        self._waiting = deque(_Task(job) for job in record.jobs if job.state == "queued")
        self._suspended: dict[Key, Event] = {}  # By identity: the event that will tell of the wait.
        self._targets = runnable_targets()

    def turn(self) -> bool:
        """Start what can start, and collect what has ended. Return whether work is left."""
        while self._idle and (task := self._take_waiting()):
            self._start(task)
        if not self._busy and not self._waiting:
            return False
        patience = min((one.poll_seconds for one in self._busy), default=isolation.POLL_SECONDS)
        ended = wait([sandbox.pipe for sandbox in self._busy], patience)
        for sandbox in list(self._busy):
            is_due = sandbox in self._busy and (sandbox.pipe in ended or sandbox.is_due_for_poll)
            if is_due and (report := sandbox.poll(0)):
                self._idle.append(sandbox)
                task = self._busy.pop(sandbox)
                (self._record_trial if task.trial else self._record_stage)(task, report)
        return True

    def close(self) -> None:
        for sandbox in (*self._idle, *self._busy):
            sandbox.close()

    def _take_waiting(self) -> _Task | None:
        for place, task in enumerate(islice(self._waiting, _LOOK_AHEAD)):
            if self._may_start(task):
                del self._waiting[place]
                return task
        return None

    def _may_start(self, task: _Task) -> bool:
        job, others = task.job, self._busy.values()
        fits = not others or job.memory + sum(one.job.memory for one in others) <= self._memory
        if task.trial:  # Once the other has ended, this one finds its result.
            is_taken = any(one.trial and one.trial[0] == task.trial[0] for one in others)
        else:
            is_taken = job.identity in {*self._suspended, *(one.job.identity for one in others)}
        return fits and not is_taken and time.monotonic() >= task.not_before

    def _start(self, task: _Task) -> None:
        job, sandbox = task.job, self._idle.pop()
        rules.apply("start", job, self._batch.events[job.index])
        job.worker, self._busy[sandbox] = self._name, task
        target = job.built_for or job.spec.options.get("target")
        job.cpu = cpu_kind() if target in self._targets else None
        previous = job.output or job.spec.source
        sandbox.start(Work(job.stage_name, job.spec, previous, job.cpu, task.trial))

    def _record_stage(self, task: _Task, report: isolation.Report) -> None:
        job, outcome, pause = task.job, report.outcome, 0.0
        timeline = self._batch.events[job.index]
        if isinstance(outcome, Suspension):
            note = rules.TRIALS_NOTE.format(count=len(outcome.trials))
            self._suspended[job.identity] = Event(time.time(), "trials", job.stage_name, note=note)
            job.trials_asked += len(outcome.trials)
            self._waiting.extendleft(_Task(job, (t.key, t.trial)) for t in outcome.trials[::-1])
            return
        timeline.append(report.event)
        if isinstance(outcome, Failure):
            pause = rules.record_failure(outcome, job, timeline)
        else:
            vars(job).update(outcome.changes)
            rules.apply("succeed" if outcome.last else "advance", job, timeline)
        if job.state == "queued":
            self._go_on(task, pause)

    def _record_trial(self, task: _Task, report: isolation.Report) -> None:
        job, timeline, pause = task.job, self._batch.events[task.job.index], 0.0
        if isinstance(report.outcome, Failure):
            timeline.append(report.event)
            pause = rules.record_trial_failure(report.outcome, task.setbacks, job, timeline)
            if job.state == "running":
                return self._go_on(task, pause)
            self._drop_trials(job)
        else:
            job.trials_done += 1
            if job.is_suspended:
                return None
            event, now = self._suspended.pop(job.identity), time.time()
            timeline.append(replace(event, time=now, seconds=round(now - event.time, 3)))
            rules.apply("resume", job, timeline)
        return self._go_on(_Task(job), pause) if job.state == "queued" else None

    def _go_on(self, task: _Task, pause: float) -> None:
        if pause:
            task.not_before = time.monotonic() + pause
            self._waiting.appendleft(task)
        else:  # It keeps its slot, so nothing identical starts meanwhile.
            self._start(task)

    def _drop_trials(self, job: Job) -> None:
        del self._suspended[job.identity]
        job.trials_asked = job.trials_done
        self._waiting = deque(task for task in self._waiting if task.job is not job)
        for sandbox in [one for one, task in self._busy.items() if task.job is job]:
            sandbox.close()
            del self._busy[sandbox]
            self._idle.append(sandbox)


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
