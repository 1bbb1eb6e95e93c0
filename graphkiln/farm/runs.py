"""Carrying a schedule's run from its manifest to its channel. Any process may do either half."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import redis

from graphkiln.farm.base import Farm
from graphkiln.pipeline.fingerprint import compiler_fingerprint
from graphkiln.runtime.errors import GraphKilnError, RequestError, UnreachableError
from graphkiln.tasks.records import retention, roster
from graphkiln.tasks.records.broker import PREFIX
from graphkiln.tasks.records.jobs import Summary, new_batch_id
from graphkiln.tasks.reports.documents import Document, status_document
from graphkiln.tasks.schedules import channels, webhook
from graphkiln.tasks.schedules.changes import Schedules
from graphkiln.tasks.schedules.records import Release, Run, Schedule, speeds_of
from graphkiln.tasks.schedules.report import run_document

_LOCK_SECONDS = 10
_MOST_STARTS = 5
_STALL_SECONDS = 600  # Time enough for workers to be restarted, or scaled up from none.
_GRACE_SECONDS = 1  # For `schedule run --wait` to conclude its own run.

_log = logging.getLogger(__name__)


class Runs:
    def __init__(self, farm: Farm, remembers: bool = False) -> None:
        self.farm = farm
        self._records = farm.redis_records
        self.schedules = Schedules(self._records, farm.store, remembers)

    def can_advance(self, schedule: Schedule) -> bool:
        """Say whether the schedule has a run that is yet to be submitted, adopted or concluded."""
        if schedule.run is None or schedule.unconfirmed:
            return False
        summary = self._summary(schedule.run)
        return summary is None or summary.finished is not None or self._needs_adopting(summary)

    def advance(
        self, name: str, batch: str | None = None, only: Run | None = None, may_start: bool = True
    ) -> bool:
        """Submit the schedule's run if that is not done, and conclude it if its batch has ended.

        Return False if another process is at it.
        """
        with self._locking(name) as ours:
            schedule = self.schedules.get(name)
            if not ours or schedule.run is None or (only and only.due != schedule.run.due):
                return ours
            if may_start and self._summary(schedule.run) is None:
                self._start(schedule, batch or new_batch_id())
                schedule = self.schedules.get(name)
            summary = schedule.run and self._summary(schedule.run)
            if summary and summary.finished:
                self._conclude(schedule, summary)
            elif summary and may_start and self._needs_adopting(summary):
                self.farm.adopt(summary.id)
                _log.info("%s: batch %s goes on with this compiler", name, summary.id)
            return True

    def watch(self, name: str) -> None:
        """Raise the alarm for a run that no worker can finish. It goes on when one comes."""
        with self._locking(name) as ours:
            schedule, now = self.schedules.get(name), self.schedules.now()
            run = schedule.run
            if not ours or not run or not (summary := self._summary(run)) or summary.finished:
                return
            workers = roster.list_workers(self._records)
            status = status_document(summary, self._records.jobs(summary.id), workers)
            if not status["waiting"]:
                if run.unserved_since:
                    self._update(schedule, unserved_since=None, stalled="")
            elif not run.unserved_since:
                self._update(schedule, unserved_since=now)
            elif now - run.unserved_since >= _STALL_SECONDS:
                why = " ".join([f"Batch {summary.id} cannot go on.", *status["waiting"]])
                if why != run.stalled and self._update(schedule, stalled=why) and not run.stalled:
                    _log.warning("%s: %s", name, why)
                    if schedule.webhook:
                        self._report(schedule, replace(run, outcome="stalled", note=why), status)

    def start_now(self, name: str, batch: str) -> Run:
        """Start a run, and return it once it has been submitted or has ended."""
        self.settled(name)
        run = self.schedules.fire_now(name)
        return self._advance_until(name, run, batch, lambda run: self._summary(run) is not None)

    def await_end(self, name: str, run: Run) -> Run:
        return self._advance_until(name, run, None, lambda run: False)

    def settled(self, name: str) -> Schedule:
        """Return a schedule, restored if Redis has lost it, and with an ended run concluded."""
        self.schedules.reconcile(name)
        while self._has_ended(schedule := self.schedules.get(name)):
            if not self.advance(name, may_start=False):
                time.sleep(0.1)
        return schedule

    def conclude_unwatched(self) -> None:
        """Conclude the runs that have ended with no scheduler, or waiting command, to see it."""
        if not roster.scheduler_hosts(self._records):
            for schedule in self.schedules.all():
                if self._has_ended(schedule, _GRACE_SECONDS):
                    self.advance(schedule.name, may_start=False)

    def remove(self, name: str) -> None:
        """Remove a schedule, and let the store collect the models of all its runs."""
        found = self.schedules.reconcile(name)
        self.schedules.remove(name)
        if found.schedule and not found.schedule.unconfirmed:
            if found.schedule.run and self._summary(found.schedule.run):
                self.farm.cancel(found.schedule.run.batch)
            self.farm.pin_closed()  # Now, or it would pin them again.
            retried = {summary.id for summary in self._records.open_batches()}
            for batch in {run.batch for run in found.runs if run.batch} - retried:
                retention.unpin(batch, self.farm.store)

    def _has_ended(self, schedule: Schedule, seconds_ago: float = 0) -> bool:
        summary = schedule.run and not schedule.unconfirmed and self._summary(schedule.run)
        if not summary or summary.finished is None:
            return False
        return not seconds_ago or summary.finished + seconds_ago < self.schedules.now()

    def _needs_adopting(self, summary: Summary) -> bool:
        """After an upgrade, a run left to the old workers would make every later one be skipped."""
        compilers = {worker.compiler for worker in roster.list_workers(self._records)}
        return summary.compiler not in compilers and compiler_fingerprint() in compilers

    def _advance_until(
        self, name: str, run: Run, batch: str | None, enough: Callable[[Run], bool]
    ) -> Run:
        """Advance a run, or wait while a scheduler does."""
        while True:
            is_free = self.advance(name, batch, only=run)  # Or the webhook may be yet to hear.
            run = next((one for one in self.schedules.look(name).runs if one.due == run.due), run)
            if is_free and (run.outcome != "running" or enough(run)):
                return run
            time.sleep(0.1)

    def _start(self, schedule: Schedule, batch: str) -> None:
        from graphkiln.tasks.manifest.expansion import expand_manifest  # It loads ONNX.

        assert schedule.run
        run = schedule.run
        if run.batch:  # Its submitter died, or Redis lost it.
            retention.unpin(run.batch, self.farm.store)
        if run.starts >= _MOST_STARTS:
            self._end(schedule, f"It could not be submitted in {run.starts} tries.")
            return
        self._update(schedule, batch=batch, starts=run.starts + 1)
        try:
            expansion = expand_manifest(schedule.manifest, measure=True)
            expansion = channels.with_baselines(expansion, batch, schedule, self.farm.store)
            jobs = self.farm.prepare(batch, expansion)
            if self._update(schedule, gates=expansion.gates.model_dump(exclude_defaults=True)):
                self.farm.start(batch, expansion, jobs, schedule=schedule.name)
                _log.info("%s: submitted batch %s", schedule.name, batch)
            else:
                retention.unpin(batch, self.farm.store)
        except GraphKilnError as error:
            if isinstance(error, UnreachableError) and schedule.run.starts < _MOST_STARTS:
                raise
            self._end(schedule, f"{error.message} {error.hint}".strip())

    def _update(self, ours: Schedule, **fields: Any) -> bool:
        """Change the run in progress, unless we have stalled and somebody has taken it over."""
        assert ours.run
        before, after = ours.run, replace(ours.run, **fields)

        def update(schedule: Schedule, history: list[Run]) -> bool:
            if schedule.run == before:
                schedule.run = after
            return schedule.run == after

        ours.run = after
        return self.schedules.change(ours.name, update)

    def _conclude(self, schedule: Schedule, summary: Summary) -> None:
        assert schedule.run
        jobs, store = self._records.jobs(summary.id), self.farm.store
        status = status_document(summary, jobs, None)
        counts = status["counts"]
        channels.inherit(jobs, schedule, schedule.run.gates, store)
        if summary.state != "succeeded":
            ends = [f"{counts[end]} {end}" for end in ("failed", "cancelled") if counts[end]]
            self._end(schedule, f"Of {counts['total']} jobs, {' and '.join(ends)}.", status)
        elif release := channels.prepare_release(status, jobs, store, self.schedules.now()):
            held_by, uncompared = channels.judge(jobs, schedule, schedule.run.gates, store)
            built = f"{counts['total'] - counts['cached']} built, {counts['cached']} cached."
            said = dict.fromkeys([*(held_by.values() or [built]), uncompared])
            note = " ".join(said).strip()
            self._end(schedule, note, status, replace(release, held_by=held_by), uncompared)
        else:
            self._end(schedule, "The store has lost some of its models.", status)

    def _end(
        self,
        ours: Schedule,
        note: str,
        status: Document | None = None,
        release: Release | None = None,
        uncompared: str = "",
    ) -> None:
        """Record the outcome and move the channel, atomically. Then tell the webhook."""
        assert ours.run
        held_by = release.held_by if release else {}
        ended = replace(
            ours.run,
            outcome="held" if held_by else "passed" if release else "failed",
            batch=ours.run.batch if status else "",
            ended=self.schedules.now(),
            note=note,
            unserved_since=None,
            stalled="",
            held_by=held_by,
            uncompared=uncompared,
            speeds=speeds_of(status["jobs"] if status else ()),
        )

        def end(schedule: Schedule, history: list[Run]) -> Schedule | None:
            if schedule.run != ours.run or schedule.releases[:1] != ours.releases[:1]:
                return None  # It is another's now, or must be judged against other models.
            history.append(ended)
            schedule.run = None
            if held_by:
                schedule.held = release
            elif release:
                channels.publish(schedule, release)
            return schedule

        if schedule := self.schedules.change(ours.name, end):
            _log.info("%s: %s. %s", schedule.name, ended.outcome, note)
            if schedule.webhook:
                self._report(schedule, ended, status)

    def _report(self, schedule: Schedule, run: Run, status: Document | None) -> None:
        text = f"GraphKiln schedule {schedule.name} {run.outcome}. {run.note}"
        if run.held_by:
            text += f" `graphkiln schedule promote {schedule.name}` releases it."
        document = {
            "schedule": schedule.name,
            **run_document(run),
            "channel": schedule.releases[0].batch if schedule.releases else None,
            "counts": status and status["counts"],
            "failures": status["failures"] if status else [],
            "text": " ".join(text.split()),
        }
        url = self.schedules.webhook_url(schedule)
        trouble = webhook.post(url, document) if url else webhook.LOST
        if trouble:
            _log.warning("%s: %s", schedule.name, trouble)
        if trouble != schedule.webhook_error:
            self.schedules.set(schedule.name, webhook_error=trouble)

    def _summary(self, run: Run) -> Summary | None:
        with suppress(RequestError):
            return self._records.summary(run.batch)
        return None

    @contextmanager
    def _locking(self, name: str) -> Iterator[bool]:
        """Hold the schedule's lock, if it is free. It lapses soon after its holder dies."""
        lock = self._records.redis.lock(f"{PREFIX}turn:{name}", _LOCK_SECONDS, thread_local=False)
        if not lock.acquire(blocking=False):
            yield False
            return
        done = threading.Event()

        def keep() -> None:
            while not done.wait(_LOCK_SECONDS / 5):
                with suppress(redis.RedisError):
                    lock.reacquire()

        threading.Thread(target=keep, daemon=True).start()
        try:
            yield True
        finally:
            done.set()
            with suppress(redis.RedisError):
                lock.release()
