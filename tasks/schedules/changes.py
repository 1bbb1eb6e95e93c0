"""The changes that commands and the clock make to a schedule."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, TypeVar

from graphkiln.runtime.errors import RequestError
from graphkiln.tasks.schedules import webhook
from graphkiln.tasks.schedules.copies import pinned_releases
from graphkiln.tasks.schedules.ledger import ScheduleLedger
from graphkiln.tasks.schedules.records import (
    NAME,
    RUNS_WITH_SPEEDS,
    Run,
    Schedule,
    Snapshot,
    no_such_schedule,
    not_confirmed,
)

_Result = TypeVar("_Result")

_HISTORY_LENGTH = 500
_MOST_MISSES_COUNTED = 10_000
_CLOCK_JUMP_SECONDS = 60  # A clock that is set back by less repeats no run.


class Schedules(ScheduleLedger):
    def add(self, new: Schedule, may_replace: bool) -> None:
        if not re.fullmatch(NAME, new.name):
            raise RequestError(
                f"{new.name!r} cannot name a schedule.",
                hint="Use up to 64 ASCII letters, digits, dots, dashes and underscores.",
            )
        new.times.check()

        def add(snapshot: Snapshot) -> None:
            old = snapshot.schedule
            if old and not may_replace:
                raise RequestError(
                    f"There is a schedule {new.name!r} already.",
                    hint="--replace changes it, and keeps its history and channel.",
                )
            kept = ("paused", "run", "releases", "held") if old else ()
            snapshot.schedule = replace(new, **{field: getattr(old, field) for field in kept})

        self._commit(new.name, add)

    def resume(self, name: str) -> None:
        """Let a schedule fire from its next time. Whoever asks for that vouches for it."""

        def resume(snapshot: Snapshot) -> None:
            schedule = _schedule_of(snapshot, name)
            if schedule.unconfirmed and schedule.webhook:  # Nobody vouches for what is not shown.
                schedule.webhook, schedule.webhook_error = "", webhook.LOST
            if not schedule.fires:
                schedule.paused, schedule.unconfirmed, schedule.last_due = False, False, now

        now = self.now()
        self._commit(name, resume)

    def remove(self, name: str) -> None:
        def empty(snapshot: Snapshot) -> None:
            snapshot.schedule = replace(
                _schedule_of(snapshot, name), paused=True, run=None, releases=[], held=None
            )

        def remove(snapshot: Snapshot) -> None:
            snapshot.schedule, snapshot.history = None, []

        # Emptied first, so no pin outlives the history that names it, wherever this is cut off.
        self._commit(name, empty)
        self.repair(name, pinned_releases(self._store))
        self._commit(name, remove)

    def set(self, name: str, **fields: Any) -> None:
        self.change(name, lambda schedule, history: vars(schedule).update(fields))

    def fire(self, name: str, now: float) -> None:
        """Account for every time that has come due: the last one runs, and the rest were missed."""

        def fire(schedule: Schedule, history: list[Run]) -> None:
            if not is_due(schedule, now):
                return
            if schedule.last_due > now:  # The clock was wrong then.
                schedule.last_due = now
                return
            due = schedule.times.last_between(schedule.last_due, now)
            earlier = takewhile(lambda t: t < due, schedule.times.times_after(schedule.last_due))
            if missed := list(islice(earlier, _MOST_MISSES_COUNTED)):
                count = f"{len(missed)}{'+' if len(missed) == _MOST_MISSES_COUNTED else ''}"
                note = f"{count} missed from this time on: no scheduler was running."
                history.append(Run(missed[0], outcome="missed", note=note))
            if schedule.run:
                history.append(Run(due, outcome="skipped", note="The last run had not ended."))
            schedule.last_due, schedule.run = due, schedule.run or Run(due)

        self.change(name, fire)

    def fire_now(self, name: str) -> Run:
        def fire(schedule: Schedule, history: list[Run]) -> Run:
            if schedule.run:
                raise RequestError(
                    f"A run of {name!r} is in progress, and runs never overlap.",
                    hint=f"Wait for it, or: graphkiln cancel {schedule.run.batch or 'BATCH'}",
                )
            schedule.run = Run(self.now(), "manual")
            return schedule.run

        return self.change(name, fire)

    def change(self, name: str, edit: Callable[[Schedule, list[Run]], _Result]) -> _Result:
        """Edit a schedule and add to its history, atomically. `edit` may be called again."""

        def change(snapshot: Snapshot) -> _Result:
            schedule = _schedule_of(snapshot, name)
            if schedule.unconfirmed:
                raise not_confirmed(schedule)
            added: list[Run] = []
            result = edit(schedule, added)
            snapshot.history = [*reversed(added), *snapshot.history][:_HISTORY_LENGTH]
            for run in snapshot.history[RUNS_WITH_SPEEDS:]:
                run.speeds = {}
            return result

        return self._commit(name, change)


def is_due(schedule: Schedule, now: float) -> bool:
    """Say whether `Schedules.fire` has anything to do."""
    if not schedule.fires:
        return False
    schedule.times.check()
    is_ahead = schedule.last_due > now + _CLOCK_JUMP_SECONDS
    return is_ahead or schedule.times.next_after(schedule.last_due) <= now


def _schedule_of(snapshot: Snapshot, name: str) -> Schedule:
    if snapshot.schedule is None:
        raise no_such_schedule(name)
    return snapshot.schedule
