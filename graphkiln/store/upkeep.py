"""Measuring, checking and shrinking a store, and the pins that keep objects in it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from graphkiln.runtime.errors import UnreachableError
from graphkiln.store.files import Listing
from graphkiln.store.objects import Key, Store, is_key, key_of

_ABANDONED_DRAFT_SECONDS = 3600
_PINS_TRUSTED_SECONDS = 2
_PIN_VERSION = 1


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


def pin(
    store: Store,
    name: str,
    objects: Iterable[Key] = (),
    results: Iterable[Key] = (),
    seconds: float | None = None,
) -> None:
    """Spare these objects, and whatever is or will be remembered under these cache keys."""
    keys = sorted(set(objects))
    expires = None if seconds is None else time.time() + seconds
    note = {"version": _PIN_VERSION, "objects": keys, "results": [*results], "expires": expires}
    store.write_note(_pin_name(name), note)
    store.share(keys)  # A remote store keeps no times of use, so it may just have dropped one.


def unpin(store: Store, name: str) -> None:
    store.files.delete(_pin_name(name))


def measure(store: Store) -> Usage:
    objects, pinned = _keyed(store, "objects"), _pinned(store)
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


def collect(store: Store, max_bytes: int, min_age: float) -> Collection:
    """Remove the least recently used objects until the rest fit in `max_bytes`.

    Pinned objects stay, as do those used in the last `min_age` seconds. A job that still loses
    an intermediate result builds it again.
    """
    objects = sorted(_keyed(store, "objects"), key=lambda file: file.used)
    total = sum(file.size for file in objects)
    removed: set[Key] = set()
    freed = pinned_bytes = recent_bytes = 0
    pinned: set[Key] = set()
    stale_at = 0.0
    for file in objects:
        if time.monotonic() > stale_at:  # Batches are submitted while we work.
            started, pinned = time.monotonic(), _pinned(store)
            reading = time.monotonic() - started
            stale_at = time.monotonic() + max(_PINS_TRUSTED_SECONDS, 2 * reading)
        if key_of(file.name) in pinned:
            pinned_bytes += file.size
        elif time.time() - _last_use(store, file.name, file.used) < min_age:
            recent_bytes += file.size
        elif total - freed > max_bytes:
            store.files.delete(file.name)
            removed.add(key_of(file.name))
            freed += file.size
    _remove_leftovers(store, removed)
    return Collection(len(removed), freed, total - freed, pinned_bytes, recent_bytes)


def trim_copies(store: Store, max_bytes: int, min_age: float) -> None:
    """Shrink this machine's copies of a remote store's objects."""
    if store.remote:
        collect(store.local, max_bytes, min_age)


def _keyed(store: Store, kind: str) -> list[Listing]:
    """List our files of a kind, without any that a file browser or a server has added."""
    return [file for file in store.files.list(kind) if is_key(key_of(file.name))]


def _last_use(store: Store, name: str, listed: float) -> float:
    try:
        return listed if store.remote else (store.folder.root / name).stat().st_atime
    except FileNotFoundError:
        return listed


def _pinned(store: Store) -> set[Key]:
    keys: set[Key] = set()
    for file in store.files.list("pins"):
        if not file.name.endswith(".json") or (note := _read_pin(store, file.name)) is None:
            continue
        if note["expires"] is not None and note["expires"] < time.time():
            store.files.delete(file.name)
            continue
        keys.update(note["objects"])
        for entry in filter(None, map(store.peek, note["results"])):
            keys.update(entry.keys)
    return keys


def _read_pin(store: Store, name: str) -> dict[str, Any] | None:
    """Return a pin, or None if it has just been removed."""
    note = store.read_note(name)
    if note is None and store.files.read(name) is None:
        return None
    if isinstance(note, dict) and note.get("version", 1) != _PIN_VERSION:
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


def _remove_leftovers(store: Store, removed: set[Key]) -> None:
    """Remove the cache entries of removed objects, and the drafts of processes that died."""
    for file in _keyed(store, "cache") if removed else []:
        entry = store.peek(key_of(file.name))
        if entry is None or not removed.isdisjoint(entry.keys):
            store.files.delete(file.name)
    for file in store.folder.list("drafts"):
        if time.time() - file.used > _ABANDONED_DRAFT_SECONDS:
            store.folder.delete(file.name)


def _pin_name(name: str) -> str:
    return f"pins/{quote(name, safe='')}.json"
