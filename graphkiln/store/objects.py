"""Immutable objects named by their SHA-256, and cache entries that point at them."""

import hashlib
import json
import mmap
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

Key = str
"""A SHA-256 in hexadecimal."""


@dataclass(frozen=True)
class Entry:
    """A result: an object, and every other object that it refers to."""

    key: Key
    needs: tuple[Key, ...] = ()


class Store:
    def __init__(self, root: Path) -> None:
        self._root = root / "v1"

    def put(self, data: bytes | memoryview) -> Key:
        return self.put_stream([data])

    def put_stream(self, chunks: Iterable[bytes | memoryview]) -> Key:
        """Store an object that need not fit in memory."""
        digest = hashlib.sha256()
        with self._draft() as draft:
            for chunk in chunks:
                digest.update(chunk)
                draft.write(chunk)
        self._publish(Path(draft.name), self._place("objects", digest.hexdigest()))
        return digest.hexdigest()

    def get(self, key: Key) -> bytes:
        return self.path(key).read_bytes()

    def map(self, key: Key) -> memoryview:
        """Return an object's bytes, read-only, without loading them."""
        with self.path(key).open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                return memoryview(b"")
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def path(self, key: Key) -> Path:
        """Return a local file that holds the object. It must not be changed."""
        return self._place("objects", key)

    def lookup(self, cache_key: Key) -> Entry | None:
        try:
            key, *needs = json.loads(self._place("cache", cache_key).read_bytes())
        except FileNotFoundError:
            return None
        return Entry(key, tuple(needs))

    def remember(self, cache_key: Key, entry: Entry) -> None:
        with self._draft() as draft:
            draft.write(json.dumps([entry.key, *entry.needs]).encode())
        self._publish(Path(draft.name), self._place("cache", cache_key))

    def _place(self, kind: str, key: Key) -> Path:
        return self._root / kind / key[:2] / key

    def _draft(self) -> "tempfile._TemporaryFileWrapper[bytes]":
        (self._root / "drafts").mkdir(parents=True, exist_ok=True)
        return tempfile.NamedTemporaryFile(dir=self._root / "drafts", delete=False)

    def _publish(self, draft: Path, place: Path) -> None:
        place.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(place)


def open_store(location: str | None = None) -> Store:
    """Open the store at `location`, or at GRAPHKILN_STORE, or in the user's cache folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Store(Path(location or os.environ.get("GRAPHKILN_STORE") or cache / "graphkiln"))
