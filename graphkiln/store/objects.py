"""Immutable objects named by their SHA-256, and cache entries that point at them."""

import copy
import hashlib
import json
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphkiln.runtime.atomic import PRIVATE, PUBLIC, replace_file
from graphkiln.runtime.errors import GraphKilnError, UnreachableError
from graphkiln.runtime.values import Value, frozen
from graphkiln.store import access, seals
from graphkiln.store.files import LAYOUT, Files, Folder
from graphkiln.store.streaming import Chunk, Hasher, chunks_of

if TYPE_CHECKING:
    from graphkiln.store.remote import Remote

Key = str
"""A SHA-256 in hexadecimal."""

Tap = Callable[[Iterable[Chunk], Hasher], Iterable[Chunk]]
"""Passes on an object's bytes. The hasher has its key once it is stored."""

_KEY = re.compile(r"[0-9a-f]{64}")
_SMALL_FILE_BYTES = 4 << 20
_TELLING_END_BYTES = 64 << 10


@frozen
class Entry(Value):
    """A result: an object, and every other object that it refers to."""

    key: Key
    needs: tuple[Key, ...] = ()

    @property
    def keys(self) -> tuple[Key, ...]:
        return (self.key, *self.needs)


class DamagedError(GraphKilnError):
    """An object is missing or was damaged. A damaged one is removed, so building again mends it."""


class Store:
    """Objects in a folder. With a `remote`, that holds the store and the folder keeps copies."""

    def __init__(self, root: Path, remote: "Remote | None" = None) -> None:
        self.folder = Folder(root / LAYOUT)
        self.remote = remote
        self.files: Files = remote or self.folder
        self.shown = remote.shown if remote else str(root)
        self._mode = PRIVATE if remote else PUBLIC  # Copies are for this user only.
        self._tap: Tap | None = None

    @property
    def local(self) -> "Store":
        """The part that is on this machine, as a store of its own."""
        return Store(self.folder.root.parent) if self.remote else self

    def restricted(self, mode: int) -> "Store":
        """Return this store, for work on a source that only `mode` may read. See `access`."""
        view = copy.copy(self)
        view._mode &= mode
        return view

    def tapped(self, tap: Tap | None) -> "Store":
        """Return this store, with whatever `put_stream` gets passing through `tap`."""
        view = copy.copy(self)
        view._tap = tap
        return view

    def put(self, data: Chunk) -> Key:
        key = hashlib.sha256(data).hexdigest()
        if not self._is_here(key):
            with self.folder.draft([data], self._mode) as draft:
                self._keep(draft, key)
        self.share([key])
        return key

    def put_stream(self, chunks: Iterable[Chunk]) -> Key:
        """Store an object that need not fit in memory. A chunk must not be changed once given."""
        hasher = Hasher()
        chunks = self._tap(chunks, hasher) if self._tap else chunks
        with self.folder.draft(hasher.passing(chunks), self._mode) as draft:
            if not self._is_here(hasher.key):
                self._keep(draft, hasher.key)
        self.share([hasher.key])
        return hasher.key

    def put_file(self, path: Path) -> Key:
        """Store a file. Nothing is written if the store holds its bytes already."""
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size < _SMALL_FILE_BYTES:
                return self.put(file.read())
            # A file of a known size and end is probably here, and is hashed before it is written.
            start = file.seek(-_TELLING_END_BYTES, os.SEEK_END)
            hint = hashlib.sha256(b"file %d %b" % (start, file.read())).hexdigest()
            if self.peek(hint):
                file.seek(0)
                key = hashlib.file_digest(file, "sha256").hexdigest()
                if self._is_here(key):
                    self.share([key])
                    return key
            file.seek(0)
            key = self.put_stream(chunks_of(file))
        self.remember(hint, Entry(key))
        return key

    def get(self, key: Key) -> bytes:
        return bytes(self.map(key))

    def map(self, key: Key) -> memoryview:
        """Return an object's bytes, read-only, without loading them."""
        path = self._fetch(key)
        with self.folder.reporting(), suppress(FileNotFoundError), open(path, "rb", 0) as file:
            if os.fstat(file.fileno()).st_size <= mmap.PAGESIZE * 16:
                return memoryview(file.read())  # Each map holds a file descriptor open.
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        raise self._damaged(key)

    def path(self, key: Key) -> Path:
        """Return a local file that holds the object. It must not be changed."""
        return Path(self._fetch(key))

    def size(self, key: Key) -> int:
        """Return an object's size without reading it, or 0 if it is not there."""
        with suppress(OSError):
            return os.stat(self.folder.locate(object_name(key))).st_size
        return (self.remote and self.remote.size(object_name(key))) or 0

    def stream(self, key: Key) -> Iterator[Chunk]:
        """Yield an object's bytes. If they turn out to be damaged, raise after the last."""
        hasher = Hasher()
        with self.path(key).open("rb") as file:
            yield from hasher.passing(chunks_of(file))
        if hasher.key != key:
            self._discard(key)
            raise self._damaged(key)

    def export(self, key: Key, destination: Path) -> None:
        """Copy an object out, hashing every byte. The file appears whole or not at all."""
        replace_file(destination, self.stream(key))

    def holds(self, keys: Sequence[Key]) -> bool:
        if self.remote:
            return not self.remote.lacks([object_name(key) for key in keys])
        return all(map(self._is_here, keys))

    def check(self, key: Key) -> bool:
        """Hash an object where the store keeps it, whatever its seal says; remove it if damaged."""
        is_here = self._is_here(key, trust_seal=False)
        return self._download(key) if self.remote else is_here

    def sync(self, keys: Iterable[Key]) -> None:
        """Make objects survive a power cut. Any other that one damages is found, and made again."""
        if not self.remote:
            self.folder.sync(map(object_name, keys))

    def open_up(self, keys: Iterable[Key]) -> None:
        """Lift the restriction on objects that were first made from a private copy of a source."""
        for key in keys:
            access.widen(self.folder.locate(object_name(key)), self._mode)

    def share(self, keys: Sequence[Key]) -> None:
        """Upload those of these objects that the remote store lacks."""
        if self.remote:
            for name in self.remote.lacks([object_name(key) for key in keys]):
                if self._is_here(key_of(name)):
                    self.remote.upload(self.folder.locate(name), name)

    def lookup(self, cache_key: Key) -> Entry | None:
        """Return what was remembered, unless any of its objects is gone or damaged."""
        entry = self.peek(cache_key)
        return entry if entry and self.holds(entry.keys) else None

    def peek(self, cache_key: Key) -> Entry | None:
        """Return what was remembered, without looking at its objects."""
        keys = self.read_note(_name("cache", cache_key))
        if isinstance(keys, list) and keys and all(map(is_key, keys)):
            return Entry(keys[0], tuple(keys[1:]))
        return None

    def remember(self, cache_key: Key, entry: Entry) -> None:
        self.write_note(_name("cache", cache_key), entry.keys, sync=False)

    def forget(self, cache_key: Key) -> None:
        self.files.delete(_name("cache", cache_key))

    def read_note(self, name: str) -> Any:
        """Return a small named JSON document, or None if it is missing or damaged."""
        try:
            return json.loads(self.files.read(name) or b"null")
        except ValueError:
            return None

    def write_note(self, name: str, document: Any, sync: bool = True) -> None:
        self.files.write(name, json.dumps(document).encode(), sync)

    def _is_here(self, key: Key, trust_seal: bool = True) -> bool:
        try:
            if seals.is_sound(self.folder.locate(object_name(key)), key, trust_seal):
                return True
        except FileNotFoundError:
            return False
        except OSError as error:
            raise self.folder.explain(error) from None
        self._discard(key)
        return False

    def _discard(self, key: Key) -> None:
        """Remove a damaged object, and forget every result that may have been made from it."""
        since = seals.trusted_since(self.folder.locate(object_name(key)), key)
        if since is not None:
            for file in self.files.list("cache"):
                if file.used >= since:
                    self.files.delete(file.name)
        self.folder.delete(object_name(key))

    def _keep(self, draft: str, key: Key) -> None:
        seals.seal(draft, key, os.stat(draft).st_size)
        self.folder.publish(draft, object_name(key))

    def _fetch(self, key: Key) -> str:
        if not self._is_here(key) and not self._download(key):
            raise self._damaged(key)
        return self.folder.locate(object_name(key))

    def _download(self, key: Key) -> bool:
        if not self.remote:
            return False
        hasher = Hasher()
        chunks = hasher.passing(self.remote.download(object_name(key)))
        with self.folder.draft(chunks, self._mode) as draft:
            if hasher.key == key:
                self._keep(draft, key)
                return True
        self.remote.delete(object_name(key))
        return False

    def _damaged(self, key: Key) -> DamagedError:
        return DamagedError(
            f"Object {key[:12]} in the store at {self.shown} is missing or was damaged.",
            hint="Compile or submit again to rebuild it. On a farm, check that every worker "
            "and submitter has the same GRAPHKILN_STORE.",
        )


def open_store(location: str | None = None) -> Store:
    """Open the store at `location`, or at GRAPHKILN_STORE, or in the user's cache folder."""
    location = location or os.environ.get("GRAPHKILN_STORE") or str(_cache_folder())
    location = location.removeprefix("file://")
    if "://" not in location:
        store = Store(Path(location).expanduser().absolute())
        store.folder.check_layout()
        return store
    from graphkiln.store.remote import Remote

    copies = _cache_folder() / "copies" / hashlib.sha256(location.encode()).hexdigest()[:16]
    return Store(copies, Remote(location))


def _cache_folder() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "graphkiln"
    except RuntimeError:  # As in a container that runs under a user with no name.
        raise UnreachableError(
            "This user has no home folder to keep a cache in.",
            hint="Set XDG_CACHE_HOME, or GRAPHKILN_STORE, to a folder that this user can write.",
        ) from None


def is_key(text: object) -> bool:
    return isinstance(text, str) and _KEY.fullmatch(text) is not None


def object_name(key: Key) -> str:
    return _name("objects", key)


def key_of(name: str) -> Key:
    return name.rpartition("/")[2]


def _name(kind: str, key: Key) -> str:
    if not is_key(key):
        raise ValueError(f"{key!r} is not a key")
    return f"{kind}/{key[:2]}/{key}"
