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
from typing import Any, TypeVar
from urllib.parse import quote

from graphkiln.runtime.errors import UnreachableError
from graphkiln.store.objects import DamagedError, Key, Store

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


@contextmanager
def collecting(store: Store, keep_ended: float) -> Iterator[Spared]:
    """Yield what is spared. Pinners wait for the block to end, so it should take only seconds."""
    with _leaving(store, "marks", {}):
        yield find_spared(store, keep_ended)


def find_spared(store: Store, keep_ended: float = math.inf) -> Spared:
    """Read the holds and pins, but for those of work that ended over `keep_ended` seconds ago."""
    starts = list(_hold_starts(store))  # First, as work makes its pin before it drops its hold.
    spared, now = Spared(), time.time()
    for note in _pins(store):
        if now - (note.get("ended") or math.inf) < keep_ended:
            starts.append(note.get("started") or math.inf)
            spared.objects.update(note["objects"])
            spared.results.update(note["results"])
    for entry in filter(None, map(store.peek, spared.results)):
        spared.objects.update(entry.keys)
    earliest = min(starts, default=math.inf) - _TIME_OF_USE_SLACK
    spared.used_since = max(earliest, now - _LONGEST_HOLD_SECONDS)
    return spared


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


def _pins(store: Store) -> Iterator[dict[str, Any]]:
    for file in store.files.list("pins"):
        if not file.name.endswith(".json") or (note := _read_pin(store, file.name)) is None:
            continue
        if note["expires"] is not None and note["expires"] < time.time():
            store.files.delete(file.name)
        else:
            yield note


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
