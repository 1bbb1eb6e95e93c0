"""Measuring, checking and shrinking a store."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from graphkiln.store import pins
from graphkiln.store.files import Listing
from graphkiln.store.objects import Key, Store, is_key, key_of

_ABANDONED_DRAFT_SECONDS = 3600
_ABANDONED_UPLOAD_SECONDS = 86400  # Counted from its start, not from its latest part.
_ROUND_SECONDS = 1  # Of deleting between two readings of the pins. Submitters wait this long.


@dataclass(frozen=True)
class Usage:
    objects: int
    bytes: int
    pinned_bytes: int
    cache_entries: int


@dataclass(frozen=True)
class Collection:
    removed_objects: int
    removed_bytes: int
    kept_bytes: int
    pinned_bytes: int
    recent_bytes: int


def measure(store: Store) -> Usage:
    objects, pinned = _keyed(store, "objects"), pins.Reader(store).read().objects
    return Usage(
        objects=len(objects),
        bytes=sum(file.size for file in objects),
        pinned_bytes=sum(file.size for file in objects if key_of(file.name) in pinned),
        cache_entries=len(_keyed(store, "cache")),
    )


def remove_damaged(store: Store) -> list[Key]:
    """Hash every object; return the keys of those that were damaged."""
    keys = [key_of(file.name) for file in _keyed(store, "objects")]
    return [key for key in keys if not store.check(key)]


def collect(
    store: Store, max_bytes: int, min_age: float, keep_ended: float = math.inf
) -> Collection:
    """Remove the least recently used objects until the rest fit in `max_bytes`.

    Pinned and held objects stay, as do those used in the last `min_age` seconds. The pins of
    work that ended over `keep_ended` seconds ago do not count.
    """
    reader = pins.Reader(store, keep_ended)
    reader.read()  # The slow first reading, for which nobody need wait.
    objects = sorted(_keyed(store, "objects"), key=lambda file: file.used)
    total = sum(file.size for file in objects)
    removed: set[Key] = set()
    freed = pinned_bytes = recent_bytes = 0
    for file, spared in _in_rounds(objects, reader):
        if key_of(file.name) in spared.objects:
            pinned_bytes += file.size
        elif _last_use(store, file) > min(time.time() - min_age, spared.used_since):
            recent_bytes += file.size
        elif total - freed > max_bytes:
            store.files.delete(file.name)
            removed.add(key_of(file.name))
            freed += file.size
    if removed:
        _remove_dead_entries(store, removed, reader)
    _remove_abandoned_drafts(store)
    return Collection(len(removed), freed, total - freed, pinned_bytes, recent_bytes)


def _keyed(store: Store, kind: str) -> list[Listing]:
    """List our files of a kind, without any that a file browser or a server has added."""
    return [file for file in store.files.list(kind) if is_key(key_of(file.name))]


def _in_rounds(
    files: Iterable[Listing], reader: pins.Reader
) -> Iterator[tuple[Listing, pins.Spared]]:
    """Pair files with what is spared, which is read again and again, as work starts meanwhile."""
    left = deque(files)
    while left:
        started = time.monotonic()
        with reader.collecting() as spared:
            end = time.monotonic() + max(_ROUND_SECONDS, time.monotonic() - started)
            while left and time.monotonic() < end:
                yield left.popleft(), spared


def _last_use(store: Store, file: Listing) -> float:
    try:
        return file.used if store.remote else (store.folder.root / file.name).stat().st_atime
    except FileNotFoundError:
        return file.used


def _remove_dead_entries(store: Store, removed: set[Key], reader: pins.Reader) -> None:
    """Remove the cache entries of removed objects, but none that a batch is about to renew."""
    dead = [
        file
        for file in _keyed(store, "cache")
        if not (entry := store.peek(key_of(file.name))) or not removed.isdisjoint(entry.keys)
    ]
    for file, spared in _in_rounds(dead, reader):
        if key_of(file.name) not in spared.results:
            store.files.delete(file.name)


def _remove_abandoned_drafts(store: Store) -> None:
    if store.remote:
        store.remote.abort_uploads(older_than=_ABANDONED_UPLOAD_SECONDS)
    for file in store.folder.list("drafts"):
        if time.time() - file.used > _ABANDONED_DRAFT_SECONDS:
            store.folder.delete(file.name)
