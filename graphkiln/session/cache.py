"""Finding a model's record in the store, by content, without importing the compiler."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from xxhash import xxh3_128

from graphkiln.pipeline import bank
from graphkiln.pipeline.fingerprint import compiler_fingerprint, installation_stamp
from graphkiln.runtime.cpu import cpu_features
from graphkiln.runtime.errors import UnreachableError
from graphkiln.session.record import Record
from graphkiln.session.source import Source, is_file
from graphkiln.store import DamagedError, Entry, Key, Store, open_store
from graphkiln.store.objects import object_name

_VERSION = 2  # Of `Record`.
_CHUNK_BYTES = 256 << 10  # It stays in the CPU's cache from the read to the hash.

_stamp = cache(installation_stamp)


class Cache:
    """One source's place in the store. Of a remote store, only this machine's part is used."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.store: Store = open_store().local
        self._compiler = self._recall(_key("compiler", _stamp()), compiler_fingerprint)
        self._bank = bank.Bank(self.store.files).contents()  # No newer than what a build will take.
        self.model = self._digest(source.content)

    def find(self, *, any_bank: bool = False) -> Record | None:
        """The model names its files of external data, and the record is of all their contents."""
        if not (names := self._read(self._key("files", self.model))):
            return None
        found = self._read(self._key("record", self.model, self.files(json.loads(names))))
        record = Record.decode(found) if found else None
        return record if record and (any_bank or record.tuning == self._tuning(record)) else None

    def keep(self, record: Record) -> None:
        record = replace(record, tuning=self._tuning(record))
        store, needs = self.store.restricted(record.mode), filter(None, [record.artefact])
        entry = Entry(store.put(record.encode()), tuple(needs))
        store.remember(self._key("record", record.model, record.files), entry)
        names = store.put(json.dumps([*record.files]).encode())
        store.remember(self._key("files", record.model), Entry(names))

    def describes_source(self, record: Record) -> bool:
        """Say whether the source's files are, right now, those that the record is about."""
        model = self._digest(self.source.content)
        return (model, self.files(record.files)) == (record.model, record.files)

    def files(self, names: Iterable[str]) -> dict[str, Key | None]:
        return {name: self._digest(self.source.beside(name)) for name in names}

    def artefact(self, record: Record) -> Path:
        """The store need not hash it, since loading checks all of it."""
        return Path(self.store.folder.locate(object_name(record.artefact)))

    def locked(self) -> AbstractContextManager[None]:
        """Exclude whoever would compile the same model. Some others share its lock."""
        return self.store.folder.locked(self._key(self.model)[:3])

    def _tuning(self, record: Record) -> Key:
        """Sum up the bank's choices for the model's problems. Any may have led to a refusal."""
        problems = None if record.refusal else record.problems

        def digest() -> Key:
            held = (each for data in self._bank.values() for each in bank.decode(data)[0])
            return _key(bank.ranking(r for r in held if problems is None or r.problem in problems))

        if not self._bank:
            return digest()
        return self._recall(self._key("tuning", sorted(self._bank), problems), digest)

    def _digest(self, content: Path | bytes | None) -> Key | None:
        """Return a SHA-256, or None for a file that cannot be read.

        A file's is remembered under its inode's state and its XXH3, which is seven times as quick.
        Times alone miss a write through a mapping, or within one tick, and XXH3 can be forged.
        """
        if isinstance(content, bytes):
            return hashlib.sha256(content).hexdigest()
        if content is None or not is_file(content):
            return None
        with suppress(OSError):
            quick = _hash_file(content)
            if entry := self.store.peek(quick):
                return entry.key
            digest = hashlib.sha256()
            self._note(_hash_file(content, digest.update), digest.hexdigest())
            return digest.hexdigest()
        return None

    def _recall(self, key: Key, work_out: Callable[[], Key]) -> Key:
        if entry := self.store.peek(key):
            return entry.key
        self._note(key, found := work_out())
        return found

    def _note(self, key: Key, value: Key) -> None:
        with suppress(UnreachableError):  # It only saves time.
            self.store.remember(key, Entry(value))

    def _read(self, key: Key) -> bytes | None:
        with suppress(DamagedError):
            if entry := self.store.peek(key):
                return self.store.get(entry.key)
        return None

    def _key(self, *parts: object) -> Key:
        return _key(self._compiler, sorted(cpu_features()), *parts)


def _key(*parts: object) -> Key:
    text = json.dumps(["session", _VERSION, *parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _hash_file(path: Path, also: Callable[[memoryview], None] = lambda chunk: None) -> Key:
    """Return a key for this file with this content. `also` sees the very same bytes."""
    quick, buffer = xxh3_128(), memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        while count := file.readinto(buffer):
            quick.update(buffer[:count])
            also(buffer[:count])
    return _key("file", status.st_ino, status.st_size, status.st_ctime_ns, quick.hexdigest())
