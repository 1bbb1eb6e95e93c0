"""Where schedules are recorded: in Redis and in the store, which are kept alike.

Every change is one Redis transaction, so two schedulers may race freely. It counts up the
schedule's revision, and is copied to the store before it is acknowledged. Wherever the two differ,
the higher revision wins.
"""

import json
import logging
import secrets
from collections.abc import Callable, Iterator
from collections.abc import Set as AbstractSet
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter

from graphkiln.runtime.errors import UnreachableError
from graphkiln.store import Store, pins
from graphkiln.store.urls import redact
from graphkiln.tasks.records.broker import FORMAT_KEY, PREFIX
from graphkiln.tasks.records.jobs import FORMAT_VERSION, to_fields
from graphkiln.tasks.records.ledger import RedisLedger
from graphkiln.tasks.schedules import copies, webhook
from graphkiln.tasks.schedules.copies import Copy, Keyring
from graphkiln.tasks.schedules.records import Run, Schedule, Snapshot, no_such_schedule

_Result = TypeVar("_Result")

_NAMES = f"{PREFIX}schedules"
_SCHEDULE, _RUN = TypeAdapter(Schedule), TypeAdapter(Run)

_log = logging.getLogger(__name__)


class _Live(NamedTuple):
    """What Redis holds."""

    snapshot: Snapshot
    key: str  # Signs its copies. There is none until the first is written.


class ScheduleLedger:
    def __init__(self, ledger: RedisLedger, store: Store, remembers: bool = False) -> None:
        """With `remembers`, this machine keeps the keys that restoring a schedule takes."""
        self._redis, self._store = ledger.redis, store
        self._keyring, self._remembers = Keyring(store), remembers

    def now(self) -> float:
        """Return Redis's time, which is the one clock that all machines share."""
        seconds, microseconds = self._redis.time()
        return float(seconds + microseconds / 1e6)

    def names(self) -> AbstractSet[str]:
        """Return the names that Redis or the store knows, those of removed schedules included."""
        return set(self._redis.smembers(_NAMES)) | copies.copied_names(self._store)

    def all(self) -> list[Schedule]:
        """Return the schedules that are in Redis."""
        names = sorted(self._redis.smembers(_NAMES))
        texts = self._redis.mget(map(_key, names)) if names else []
        return [schedule for text in texts if (schedule := _decode(_SCHEDULE, text))]

    def get(self, name: str) -> Schedule:
        if schedule := _decode(_SCHEDULE, self._redis.get(_key(name))):
            return schedule
        raise no_such_schedule(name)

    def look(self, name: str) -> Snapshot:
        """Return a schedule and its history, from the store if Redis has lost them."""
        snapshot = self._read(name).snapshot
        copy = None if snapshot.schedule else copies.read_copy(self._store, name)
        return copy.snapshot if copy and copy.snapshot.revision >= snapshot.revision else snapshot

    def survey(self) -> Iterator[tuple[Schedule, list[Run]]]:
        """Yield every schedule that can be read, with its runs. This changes nothing."""
        names: AbstractSet[str] = self._redis.smembers(_NAMES)
        with suppress(UnreachableError):
            names = self.names()
        for name in sorted(names):
            with suppress(UnreachableError):
                if (found := self.look(name)).schedule:
                    yield found.schedule, found.runs

    def webhook_url(self, schedule: Schedule) -> str | None:
        """Return the URL that a schedule's sealed webhook stands for, unless it has been lost."""
        return webhook.unseal(schedule.webhook, self._read(schedule.name).key, self._store)

    def repair(self, name: str, pinned: AbstractSet[str]) -> None:
        """Reconcile a schedule, and drop those of the `pinned` that an interrupted change left."""
        snapshot = self.reconcile(name)
        if snapshot.schedule and not snapshot.schedule.unconfirmed:
            for batch in {run.batch for run in snapshot.history} - snapshot.schedule.batches:
                if batch in pinned:
                    pins.unpin(self._store, copies.channel_pin(batch))

    def reconcile(self, name: str) -> Snapshot:
        """Bring whichever of Redis and the store is behind up to the other."""
        copy = copies.read_copy(self._store, name)  # First, or a change would seem to be a loss.

        def reconcile(pipe: Any) -> _Live:
            old = self._read(name)
            live = self._restore(name, copy, old) if copy else old
            schedule = live.snapshot.schedule
            if schedule and not schedule.unconfirmed:
                live = self._seal(live)
            pipe.multi()
            if live != old:
                _write(pipe, name, live)
            return live

        live: _Live = self._redis.transaction(reconcile, *_keys(name), value_from_callable=True)
        self._publish(name, live, copy)
        return live.snapshot

    def _restore(self, name: str, copy: Copy, live: _Live) -> _Live:
        """Return what Redis should hold, given the store's copy."""
        ours, theirs = live.snapshot, copy.snapshot
        key = next(filter(copy.is_signed_with, (live.key, self._keyring.recall(name))), "")
        if ours.schedule and not ours.schedule.unconfirmed:
            if not key and theirs.revision >= ours.revision:
                raise UnreachableError(
                    f"{copies.copy_name(name)} in the store at {self._store.shown} was not written "
                    f"by this farm, which has a schedule {name!r} too.",
                    hint="Give each farm that has schedules a store of its own. If there is no "
                    "other farm, find out who wrote that file, and delete it: it is written anew.",
                )
            if theirs.revision <= ours.revision:
                return _Live(ours, key or live.key)
        elif theirs.revision < ours.revision and live.key:
            return live
        schedule = theirs.schedule and replace(theirs.schedule, unconfirmed=not key)
        return _Live(replace(theirs, schedule=schedule), key)

    def _seal(self, live: _Live) -> _Live:
        """Give a schedule a key if it has none, and put its webhook under that key."""
        key, schedule = live.key or secrets.token_hex(), live.snapshot.schedule
        if schedule and schedule.webhook:
            schedule = replace(schedule, webhook=webhook.seal(schedule.webhook, key, self._store))
        return _Live(replace(live.snapshot, schedule=schedule), key)

    def _commit(self, name: str, edit: Callable[[Snapshot], _Result]) -> _Result:
        def commit(pipe: Any) -> tuple[_Result, Schedule | None, _Live]:
            snapshot, key = self._read(name)
            old = deepcopy(snapshot.schedule)
            result = edit(snapshot)
            snapshot.revision += 1
            live = self._seal(_Live(snapshot, key))
            pipe.multi()
            _write(pipe, name, live)
            return result, old, live

        self.reconcile(name)
        result: _Result
        result, old, live = self._redis.transaction(commit, *_keys(name), value_from_callable=True)
        self._publish(name, live)
        if old:
            self._let_go(old, live.snapshot.schedule)
        return result

    def _let_go(self, old: Schedule, new: Schedule | None) -> None:
        """Free what a change has left unused in the store."""
        for batch in old.batches - (new.batches if new else set()):
            pins.unpin(self._store, copies.channel_pin(batch))
        if old.webhook and old.webhook != (new and new.webhook):
            webhook.discard(old.webhook, self._store)

    def _publish(self, name: str, live: _Live, copy: Copy | None = None) -> None:
        """Write the store's copy, unless it is `copy` already."""
        if not live.key:
            return
        self._remember(name, live)
        document = copies.copy_document(*live)
        if not copy or copy.document != document:
            self._store.write_note(copies.copy_name(name), document)
            latest = self._read(name)
            if latest.snapshot.revision > live.snapshot.revision:  # We may have written over it.
                self._publish(name, latest)

    def _remember(self, name: str, live: _Live) -> None:
        schedule = live.snapshot.schedule
        try:
            if self._remembers and schedule:
                self._keyring.remember(name, live.key)
            elif self._remembers:
                self._keyring.forget(name)
        except OSError as error:
            _log.warning(
                "The key of the schedule %s cannot be kept in %s: %s. Set XDG_STATE_HOME, or this "
                "machine cannot restore it if Redis loses its data.",
                *(name, self._keyring.folder, error.strerror or error),
            )

    def _read(self, name: str) -> _Live:
        record, history, copy = _keys(name)
        with self._redis.pipeline() as pipe:
            pipe.get(record).lrange(history, 0, -1).hmget(copy, "revision", "key")
            text, texts, (revision, key) = pipe.execute()
        runs = [run for text in texts if (run := _decode(_RUN, text))]
        for run in runs if revision is None else ():  # Notes from before copies hid fewer secrets.
            run.note = redact(run.note)
        return _Live(Snapshot(int(revision or 0), _decode(_SCHEDULE, text), runs), key or "")


def _write(pipe: Any, name: str, live: _Live) -> None:
    record, history, copy = _keys(name)
    pipe.set(FORMAT_KEY, FORMAT_VERSION, nx=True).delete(record, history).srem(_NAMES, name)
    pipe.hset(copy, mapping={"revision": live.snapshot.revision, "key": live.key})
    if schedule := live.snapshot.schedule:
        pipe.set(record, json.dumps(schedule, default=to_fields)).sadd(_NAMES, name)
    if runs := live.snapshot.history:
        pipe.rpush(history, *(json.dumps(to_fields(run)) for run in runs))


def _key(name: str, kind: str = "schedule") -> str:
    return f"{PREFIX}{kind}:{name}"


def _keys(name: str) -> tuple[str, str, str]:
    return _key(name), _key(name, "history"), _key(name, "copy")


def _decode(kind: TypeAdapter[_Result], text: str | None) -> _Result | None:
    """A damaged record counts as a lost one, which the store's copy then replaces."""
    with suppress(ValueError):
        return kind.validate_python(json.loads(text or ""))
    return None
