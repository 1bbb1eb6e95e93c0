"""Schedules in Redis: their definitions, the run in progress, their history and their channel.

Every change is one transaction on the schedule's key, so two schedulers may race freely.
"""

import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any, TypeVar

from graphkiln.runtime.errors import RequestError
from graphkiln.store import Key
from graphkiln.tasks.broker import FORMAT_KEY, PREFIX
from graphkiln.tasks.cron import Cron
from graphkiln.tasks.jobs import FORMAT_VERSION, from_fields, to_fields
from graphkiln.tasks.ledger import RedisLedger

_Result = TypeVar("_Result")

HISTORY_LENGTH = 500
_MOST_MISSES_COUNTED = 10_000


@dataclass
class Run:
    due: float
    trigger: str = "cron"  # Or "manual".
    outcome: str = "running"  # Or: passed, failed, skipped, missed, rolled back.
    batch: str = ""
    starts: int = 0  # How often somebody has begun to submit it.
    ended: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Release:
    """The models of a run that passed."""

    batch: str
    time: float
    contents: Key  # Its status document and jobs.
    digest: str  # Equal for releases of the same files.


@dataclass
class Schedule:
    name: str
    manifest: str
    cron: str
    zone: str
    webhook: str = field(default="", repr=False)  # Such URLs are secrets.
    paused: bool = False
    last_due: float = field(default_factory=time.time)  # Every earlier time is accounted for.
    run: Run | None = None
    releases: list[Release] = field(default_factory=list)  # The channel: newest first.
    webhook_error: str = ""

    @property
    def times(self) -> Cron:
        return Cron(self.cron, self.zone)

    @property
    def next_due(self) -> float | None:
        return None if self.paused else self.times.next_after(self.last_due)


class Schedules:
    def __init__(self, ledger: RedisLedger) -> None:
        self._redis = ledger.redis

    def all(self) -> list[Schedule]:
        names = sorted(self._redis.smembers(f"{PREFIX}schedules"))
        texts = self._redis.mget(map(_key, names)) if names else []
        return [_decode(text) for text in texts if text]

    def get(self, name: str) -> Schedule:
        return _decode(self._redis.get(_key(name)) or _refuse_unknown(name))

    def history(self, name: str, limit: int) -> list[Run]:
        """Return the latest runs, newest first, the one in progress included."""
        run = self.get(name).run
        texts = self._redis.lrange(_key(name, "history"), 0, limit - 1)
        return [*filter(None, [run]), *(from_fields(Run, json.loads(t)) for t in texts)][:limit]

    def add(self, schedule: Schedule, replace: bool) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,63}", schedule.name, re.ASCII):
            raise RequestError(
                f"{schedule.name!r} cannot name a schedule.",
                hint="Use up to 64 ASCII letters, digits, dots, dashes and underscores.",
            )
        schedule.times.check()
        with self._redis.pipeline() as pipe:
            pipe.set(_key(schedule.name), _encode(schedule), nx=True)
            pipe.set(FORMAT_KEY, FORMAT_VERSION, nx=True)
            added, *_ = pipe.sadd(f"{PREFIX}schedules", schedule.name).execute()
        if not added and not replace:
            raise RequestError(
                f"There is a schedule {schedule.name!r} already.",
                hint="--replace changes it, and keeps its history and channel.",
            )
        if not added:
            fields = ("manifest", "cron", "zone", "webhook", "last_due")
            self.set(schedule.name, **{name: getattr(schedule, name) for name in fields})

    def remove(self, name: str) -> None:
        with self._redis.pipeline() as pipe:
            pipe.delete(_key(name), _key(name, "history")).srem(f"{PREFIX}schedules", name)
            pipe.execute()

    def set(self, name: str, **fields: Any) -> None:
        self.change(name, lambda schedule, history: vars(schedule).update(fields))

    def fire(self, name: str, now: float) -> None:
        """Account for every time that has come due: the last one runs, and the rest were missed."""

        def fire(schedule: Schedule, history: list[Run]) -> None:
            due = schedule.times.last_until(now)
            if schedule.paused or due <= schedule.last_due:
                return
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
            schedule.run = Run(time.time(), "manual")
            return schedule.run

        return self.change(name, fire)

    def change(self, name: str, edit: Callable[[Schedule, list[Run]], _Result]) -> _Result:
        """Edit a schedule and add to its history, atomically. `edit` may be called again."""

        def transact(pipe: Any) -> _Result:
            schedule = _decode(pipe.get(_key(name)) or _refuse_unknown(name))
            history: list[Run] = []
            result = edit(schedule, history)
            pipe.multi()
            pipe.set(_key(name), _encode(schedule))
            for run in history:
                pipe.lpush(_key(name, "history"), json.dumps(to_fields(run)))
            pipe.ltrim(_key(name, "history"), 0, HISTORY_LENGTH - 1)
            return result

        result: _Result = self._redis.transaction(transact, _key(name), value_from_callable=True)
        return result


def _key(name: str, kind: str = "schedule") -> str:
    return f"{PREFIX}{kind}:{name}"


def _encode(schedule: Schedule) -> str:
    return json.dumps(schedule, default=to_fields)


def _decode(text: str) -> Schedule:
    fields = json.loads(text)
    schedule = from_fields(Schedule, fields)
    schedule.run = from_fields(Run, fields["run"]) if "run" in fields else None
    schedule.releases = [from_fields(Release, release) for release in fields["releases"]]
    return schedule


def _refuse_unknown(name: str) -> str:
    raise RequestError(f"There is no schedule {name!r}.", "`graphkiln schedule list` lists them.")
