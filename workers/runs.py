"""Carrying a schedule's run from its manifest to its channel. Any process may do either half."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import redis

from graphkiln.pipeline.fingerprint import compiler_fingerprint
from graphkiln.runtime.errors import GraphKilnError, RequestError, UnreachableError
from graphkiln.store import upkeep
from graphkiln.tasks import channels, roster, webhook
from graphkiln.tasks.broker import PREFIX
from graphkiln.tasks.jobs import Summary, new_batch_id
from graphkiln.tasks.report import Document, status_document
from graphkiln.tasks.schedule_report import run_document
from graphkiln.tasks.schedules import HISTORY_LENGTH, Release, Run, Schedule, Schedules
from graphkiln.workers.farm import Farm, redis_records

_LOCK_SECONDS = 10
_MOST_STARTS = 5

_log = logging.getLogger(__name__)


class Runs:
    def __init__(self, farm: Farm) -> None:
        self.farm = farm
        self._records = redis_records(farm)
        self.schedules = Schedules(self._records)

    def needs_attention(self, schedule: Schedule) -> bool:
        """Say whether the schedule has a run that is yet to be submitted, adopted or concluded."""
        if schedule.run is None:
            return False
        summary = self._summary(schedule.run)
        return summary is None or summary.finished is not None or self._needs_adopting(summary)

    def advance(
        self, name: str, batch: str | None = None, only: Run | None = None, may_start: bool = True
    ) -> None:
        """Submit the schedule's run if that is not done, and conclude it if its batch has ended."""
        with self._turn(name) as ours:
            schedule = self.schedules.get(name)
            if not ours or schedule.run is None or (only and only.due != schedule.run.due):
                return
            if may_start and self._summary(schedule.run) is None:
                self._start(schedule, batch or new_batch_id())
                schedule = self.schedules.get(name)
            if not schedule.run or not (summary := self._summary(schedule.run)):
                return
            if summary.finished:
                self._conclude(schedule.name, schedule.run, summary)
            elif may_start and self._needs_adopting(summary):
                self.farm.adopt(summary.id)
                _log.info("%s: batch %s goes on with this compiler", name, summary.id)

    def start_now(self, name: str, batch: str) -> Run:
        """Start a run, and return it once it has been submitted or has ended."""
        self.settled(name)
        run = self.schedules.fire_now(name)
        return self._drive(name, run, batch, lambda run: self._summary(run) is not None)

    def await_end(self, name: str, run: Run) -> Run:
        return self._drive(name, run, None, lambda run: False)

    def settled(self, name: str) -> Schedule:
        """Return a schedule, first concluding a run that has ended with no scheduler to see it."""
        if self.needs_attention(self.schedules.get(name)):
            self.advance(name, may_start=False)
        return self.schedules.get(name)

    def remove(self, name: str) -> None:
        schedule = self.schedules.get(name)
        self.schedules.remove(name)
        for release in schedule.releases:
            channels.drop_release(release.batch, self.farm.store)
        if schedule.run and self._summary(schedule.run):
            self.farm.cancel(schedule.run.batch)
            upkeep.unpin(self.farm.store, f"batch-{schedule.run.batch}")

    def _needs_adopting(self, summary: Summary) -> bool:
        """After an upgrade, a run left to the old workers would make every later one be skipped."""
        compilers = {worker.compiler for worker in roster.list_workers(self._records)}
        return summary.compiler not in compilers and compiler_fingerprint() in compilers

    def _drive(self, name: str, run: Run, batch: str | None, enough: Callable[[Run], bool]) -> Run:
        """Advance a run, or wait while a scheduler does."""
        while True:
            self.advance(name, batch, only=run)
            runs = self.schedules.history(name, HISTORY_LENGTH)
            run = next(one for one in runs if one.due == run.due)
            if run.outcome != "running" or enough(run):
                return run
            time.sleep(0.1)

    def _start(self, schedule: Schedule, batch: str) -> None:
        from graphkiln.tasks.manifest import expand_manifest
        from graphkiln.tasks.submission import prepare_jobs, summarise

        assert schedule.run
        run = schedule.run
        if run.starts >= _MOST_STARTS:
            self._end(schedule.name, run, f"It could not be submitted in {run.starts} tries.")
            return
        run.batch, run.starts = batch, run.starts + 1
        self.schedules.set(schedule.name, run=run)
        try:
            expansion = expand_manifest(schedule.manifest)
            jobs = prepare_jobs(expansion, self.farm.store)
            if self.schedules.get(schedule.name).run == run:  # Or we stalled, and were replaced.
                self.farm.start(summarise(batch, expansion, schedule=schedule.name), jobs)
                _log.info("%s: submitted batch %s", schedule.name, batch)
        except GraphKilnError as error:
            if isinstance(error, UnreachableError) and run.starts < _MOST_STARTS:
                raise
            self._end(schedule.name, run, f"{error.message} {error.hint}".strip())

    def _conclude(self, name: str, run: Run, summary: Summary) -> None:
        jobs = self._records.jobs(run.batch)
        status = status_document(summary, jobs, None)
        counts, release = status["counts"], None
        if summary.state == "succeeded":
            release = channels.prepare_release(status, jobs, self.farm.store)
            note = f"{counts['total'] - counts['cached']} built, {counts['cached']} cached."
            note = note if release else "The store has lost some of its models."
        else:
            ends = [f"{counts[end]} {end}" for end in ("failed", "cancelled") if counts[end]]
            note = f"Of {counts['total']} jobs, {' and '.join(ends)}."
        self._end(name, run, note, status, release)
        upkeep.unpin(self.farm.store, f"batch-{run.batch}")

    def _end(
        self,
        name: str,
        run: Run,
        note: str,
        status: Document | None = None,
        release: Release | None = None,
    ) -> None:
        """Record the outcome and move the channel, in one step. Then tell the webhook."""
        outcome = "passed" if release else "failed"
        batch = run.batch if status else ""
        ended = Run(run.due, run.trigger, outcome, batch, run.starts, time.time(), note)

        def end(schedule: Schedule, history: list[Run]) -> tuple[Schedule, list[Release]] | None:
            if schedule.run != run:
                return None
            history.append(ended)
            releases = [*filter(None, [release]), *schedule.releases]
            # An unchanged release takes its twin's place, so that a rollback always changes a file.
            same = len(releases) > 1 and releases[0].digest == releases[1].digest
            dropped = [releases.pop(1)] if same else releases[channels.RELEASES_KEPT :]
            schedule.run, schedule.releases = None, releases[: channels.RELEASES_KEPT]
            return schedule, dropped

        if changed := self.schedules.change(name, end):
            schedule, dropped = changed
            _log.info("%s: %s. %s", name, outcome, note)
            for old in dropped:
                channels.drop_release(old.batch, self.farm.store)
            if schedule.webhook:
                self._report(schedule, ended, status)

    def _report(self, schedule: Schedule, run: Run, status: Document | None) -> None:
        document = {
            "schedule": schedule.name,
            **run_document(run),
            "channel": schedule.releases[0].batch if schedule.releases else None,
            "counts": status and status["counts"],
            "failures": status["failures"] if status else [],
            "text": f"GraphKiln schedule {schedule.name} {run.outcome}. {run.note}",
        }
        trouble = webhook.post(schedule.webhook, document)
        if trouble:
            _log.warning("%s: %s", schedule.name, trouble)
        self.schedules.set(schedule.name, webhook_error=trouble)

    def _summary(self, run: Run) -> Summary | None:
        with suppress(RequestError):
            return self._records.summary(run.batch)
        return None

    @contextmanager
    def _turn(self, name: str) -> Iterator[bool]:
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
