"""What keeps objects in a store while `cache gc` runs, with no lock, which a bucket cannot give.

A *pin* names objects. A *hold* stands for work in progress, whose objects have no names yet: it
spares whatever has been used since the work began.

A collector leaves a mark, then reads the pins, then deletes. A pinner writes its pin, then waits
for the marks that it sees to go. So either the collector has seen the pin, or it has finished by
the time that `pin` returns, and what the store holds then is there to stay.
"""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from graphkiln.runtime.errors import UnreachableError
from graphkiln.store.files import Listing
from graphkiln.store.objects import DamagedError, Entry, Key, Store
from graphkiln.store.remote import REQUESTS_AT_ONCE
from graphkiln.store.streaming import map_in_threads

_Result = TypeVar("_Result")

_VERSION = 1
_LONGEST_HOLD_SECONDS = 3600  # A stage's default time limit. Older work is built again if lost.
_TIME_OF_USE_SLACK = 2  # An object's time of use may lag by a second, and S3 rounds it.
_ABANDONED_HOLD_SECONDS = 86400
_ABANDONED_MARK_SECONDS = 30
_TRIES = 3


@dataclass
class Spared:
    """What a collector must leave alone."""

    objects: set[Key] = field(default_factory=set)
    results: set[Key] = field(default_factory=set)  # Cache keys.
    used_since: float = math.inf


def pin(
    store: Store,
    name: str,
    objects: Iterable[Key] = (),
    results: Iterable[Key] = (),
    seconds: float | None = None,
    *,
    started: float | None = None,
    ended: float | None = None,
) -> None:
    """Spare these objects, and whatever is or will be remembered under these cache keys.

    Those that the store holds on return are on disk, and stay. A pin of work that has `started`
    is a hold too. One of work that has `ended` is given up by a collector that is told to.
    """
    keys = sorted(set(objects))
    note = {
        "version": _VERSION,
        "objects": keys,
        "results": [*results],
        "expires": None if seconds is None else time.time() + seconds,
        "started": started,
        "ended": ended,
    }
    store.write_note(_pin_name(name), note)
    await_collectors(store)
    store.share(keys)  # A remote store keeps no times of use, so it may just have dropped one.
    store.sync(keys)


def unpin(store: Store, name: str) -> None:
    store.files.delete(_pin_name(name))


def run_held(store: Store, work: Callable[[], _Result]) -> _Result:
    """Do work that a collector must not disturb. It has to be safe to repeat.

    A hold cannot mark an old object as used if it is in a bucket, or is another user's. If such
    an object goes, the next try writes it anew, and then it is covered.
    """
    with _leaving(store, "holds", {"started": time.time()}):
        for _ in range(_TRIES - 1):
            with suppress(DamagedError):
                return work()
        return work()


def await_collectors(store: Store) -> None:
    """Wait until no collector acts on pins that it read before now."""
    deadline = time.monotonic() + _ABANDONED_MARK_SECONDS
    for mark in list(store.files.list("marks")):
        while store.files.read(mark.name) is not None:
            if time.monotonic() > deadline or time.time() > mark.used + _ABANDONED_MARK_SECONDS:
                store.files.delete(mark.name)
            time.sleep(0.02)


class Reader:
    """Reads the holds and pins, but for those of work that ended over `keep_ended` seconds ago.

    What cannot have changed is read only once, so that later readings are quick in a bucket too.
    """

    def __init__(self, store: Store, keep_ended: float = math.inf) -> None:
        self._store, self._keep_ended = store, keep_ended
        self._map = partial(map_in_threads, threads=REQUESTS_AT_ONCE if store.remote else 1)
        self._ended: dict[Listing, dict[str, Any]] = {}
        self._results: dict[Key, Entry] = {}

    @contextmanager
    def collecting(self) -> Iterator[Spared]:
        """Yield what is spared. Pinners wait for the block to end, so it must be short."""
        with _leaving(self._store, "marks", {}):
            yield self.read()

    def read(self) -> Spared:
        starts = list(_hold_starts(self._store))  # First: work pins before it drops its hold.
        spared, now = Spared(), time.time()
        for note in self._pins():
            if now - (note.get("ended") or math.inf) < self._keep_ended:
                starts.append(note.get("started") or math.inf)
                spared.objects.update(note["objects"])
                spared.results.update(note["results"])
        awaited = [*spared.results - self._results.keys()]
        entries = zip(awaited, self._map(self._store.peek, awaited), strict=True)
        self._results |= {result: entry for result, entry in entries if entry}
        spared.objects.update(key for entry in self._results.values() for key in entry.keys)
        earliest = min(starts, default=math.inf) - _TIME_OF_USE_SLACK
        spared.used_since = max(earliest, now - _LONGEST_HOLD_SECONDS)
        return spared

    def _pins(self) -> Iterator[dict[str, Any]]:
        def read(file: Listing) -> dict[str, Any] | None:
            return self._ended.get(file) or _read_pin(self._store, file.name)

        files = [file for file in self._store.files.list("pins") if file.name.endswith(".json")]
        for file, note in zip(files, self._map(read, files), strict=True):
            if note and (note["expires"] or math.inf) < time.time():
                self._store.files.delete(file.name)
            elif note:
                if note.get("ended"):
                    self._ended[file] = note
                yield note


@contextmanager
def _leaving(store: Store, folder: str, note: dict[str, Any]) -> Iterator[None]:
    """Leave a note for the time being, unless the store is full or may only be read."""
    name = f"{folder}/{os.urandom(8).hex()}.json"
    try:
        with suppress(UnreachableError):
            store.write_note(name, note, sync=False)
        yield
    finally:
        with suppress(UnreachableError):
            store.files.delete(name)


def _hold_starts(store: Store) -> Iterator[float]:
    for file in store.files.list("holds"):
        match store.read_note(file.name):
            case {"started": float(started)} if time.time() - started < _ABANDONED_HOLD_SECONDS:
                yield started
            case _:
                store.files.delete(file.name)


def _read_pin(store: Store, name: str) -> dict[str, Any] | None:
    """Return a pin, or None if it has just been removed."""
    note = store.read_note(name)
    if note is None and store.files.read(name) is None:
        return None
    if isinstance(note, dict) and note.get("version", 1) != _VERSION:
        fault, hint = "is from a newer GraphKiln", "Upgrade GraphKiln here."
    elif isinstance(note, dict) and note.keys() >= {"objects", "results", "expires"}:
        return note
    else:
        fault, hint = "is damaged", "Remove that file if its batch or channel is no longer needed."
    raise UnreachableError(
        f"{name} in the store at {store.shown} {fault}, so it is not known which objects "
        "are in use.",
        hint,
    )


def _pin_name(name: str) -> str:
    return f"pins/{quote(name, safe='')}.json"
