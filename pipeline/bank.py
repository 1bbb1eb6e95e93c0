"""The tuning bank: which candidate won, by problem and kind of CPU.

A bank's files never change. A writer adds one that holds its records and all that it has read, and
then deletes those that it has read. Merging is the same in any order, so writers need no lock, in
a folder or on S3, and none can lose a better result.

A build never reads a bank, but a *snapshot*: an object that is an input like the data.
"""

import hashlib
import json
import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from graphkiln.pipeline.fingerprint import kernels_fingerprint
from graphkiln.runtime.errors import UnreachableError
from graphkiln.store import Key, Store
from graphkiln.store.files import BANK, Files, Folder

FOLDER_OPTIONS = {"operators": "operator_bank", "model": "model_bank"}
"""By `tune_scope`, the option that names a folder for such records."""

_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_MOST_LISTINGS = 10


@dataclass(frozen=True, order=True)
class Record:
    kernels: str  # Their fingerprint.
    target: str
    cpu: str
    model: str  # The fused program that it is for, or empty if it is for any.
    problem: str
    choice: str
    speedup: float = 1.0  # Over the cost model's choice, timed side by side.
    tried: tuple[str, ...] = ()  # The candidates that have been timed.

    @property
    def subject(self) -> tuple[str, ...]:
        """What records have in common if they compete."""
        return self.kernels, self.target, self.cpu, self.model, self.problem

    @property
    def is_current(self) -> bool:
        return self.kernels == kernels_fingerprint()


def merge(*groups: Iterable[Record]) -> list[Record]:
    """Keep each choice's best result. The runners-up serve builds that may not take the winner."""
    merged = []
    everything = sorted(record for group in groups for record in group)
    for _, same in groupby(everything, lambda record: (record.subject, record.choice)):
        records = list(same)
        tried = sorted({choice for record in records for choice in record.tried})
        merged.append(replace(records[-1], tried=tuple(tried)))
    return merged


def best(records: Iterable[Record]) -> Record | None:
    return max(records, key=lambda r: (bool(r.model), r.speedup, r.choice), default=None)


def winners(records: Iterable[Record]) -> list[Record]:
    rivals = groupby(sorted(records), lambda record: record.subject)
    return [winner for _, same in rivals if (winner := best(same))]


def ranking(records: Iterable[Record]) -> list[tuple[str, ...]]:
    """Return all that builds can tell of the records: which choices come first, for what.

    A record for any model that has no speedup only confirms the cost model's choice.
    """
    telling = (r for r in merge(records) if r.is_current and (r.model or r.speedup > 1))
    ranked = sorted(telling, key=lambda r: (r.subject, r.speedup, r.choice))
    return [(*record.subject, record.choice) for record in ranked]


def encode(records: Iterable[Record]) -> bytes:
    """Write a line of JSON for each record, with a checksum."""
    lines = (json.dumps({**vars(record), "check": _checksum(record)}) for record in records)
    return "".join(f"{line}\n" for line in lines).encode()


def decode(data: bytes) -> tuple[list[Record], int]:
    """Return the sound records, and the number of damaged lines."""
    found = [_decode_line(line) for line in data.splitlines() if line.strip()]
    return [record for record in found if record], found.count(None)


class _BankFolder(Folder):
    def explain(self, error: OSError) -> UnreachableError:
        return UnreachableError(
            f"The bank at {self.root.parent} cannot be used: {error.strerror or error}.",
            hint="Name a folder that this user can read and write, on a disk with room.",
        )


class Bank:
    def __init__(self, files: Files) -> None:
        self._files = files

    @classmethod
    def in_folder(cls, folder: str | Path) -> "Bank":
        return cls(_BankFolder(Path(folder, "graphkiln")))

    def read(self, target: str | None = None) -> list[Record]:
        """Return this compiler's records for a target. With none, return all that are sound."""
        if target is None:
            return self._read(BANK)[0]
        records = self._read(_folder(kernels_fingerprint(), target))[0]
        return [record for record in records if record.is_current and record.target == target]

    def add(self, records: Iterable[Record]) -> None:
        for folder, added in groupby(sorted(records), lambda r: _folder(r.kernels, r.target)):
            held, names = self._read(folder)
            if (merged := merge(held, added)) == held:
                continue
            data = encode(merged)
            new = f"{folder}/{hashlib.sha256(data).hexdigest()}.jsonl"
            self._files.write(new, data)
            for name in set(names) - {new}:
                self._files.delete(name)

    def file_names(self) -> list[str]:
        """They change whenever the records do."""
        return sorted(self._list(BANK))

    def clear(self, keep_current: bool) -> None:
        for name in self.file_names():
            if not (keep_current and name.startswith(f"{BANK}/{kernels_fingerprint()}/")):
                self._files.delete(name)

    def contents(self, folder: str = BANK) -> dict[str, bytes]:
        """Return the files by name, for `decode`. A name is a hash of the content."""
        files: dict[str, bytes | None] = {}
        for _ in range(_MOST_LISTINGS):
            fresh = {name: self._files.read(name) for name in self._list(folder) - files.keys()}
            files |= fresh
            if None not in fresh.values():  # Or else a writer has moved one into a newer file.
                break
        return {name: data for name, data in files.items() if data is not None}

    def _read(self, folder: str) -> tuple[list[Record], list[str]]:
        found = self.contents(folder)
        return merge(*(decode(data)[0] for data in found.values())), list(found)

    def _list(self, folder: str) -> set[str]:
        return {file.name for file in self._files.list(folder) if file.name.endswith(".jsonl")}


class Snapshots:
    """Takes the snapshots of requests that are made together. It reads each bank once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._take = cache(self._take_anew)

    def take(self, options: Mapping[str, Any], cpus: Sequence[str]) -> Key | None:
        """Store what the banks hold for a request, on the first of `cpus` of which they know."""
        if not options.get("search", True):
            return None
        folders = tuple(filter(None, map(options.get, FOLDER_OPTIONS.values())))
        return self._take(options["target"], folders, tuple(cpus), bool(options.get("tune")))

    def _take_anew(
        self, target: str, folders: Sequence[str], cpus: Sequence[str], is_tuned: bool
    ) -> Key | None:
        banks = [Bank(self._store.files), *map(Bank.in_folder, folders)]
        records = merge(*(bank.read(target) for bank in banks))
        if not is_tuned:  # Or else a farm has yet to say which kind will time it.
            known = {record.cpu for record in records}
            records = of_cpu(records, next((cpu for cpu in cpus if cpu in known), ""))
        return save_snapshot(records, self._store)


def save_snapshot(records: Sequence[Record], store: Store) -> Key | None:
    return store.put(encode(records)) if records else None


def load_snapshot(key: Key | None, store: Store) -> list[Record]:
    """A batch may have been moved to other kernels since it took its snapshot."""
    return [record for record in decode(store.get(key))[0] if record.is_current] if key else []


def of_cpu(records: Iterable[Record], cpu: str) -> list[Record]:
    return [record for record in records if record.cpu == cpu]


def by_problem(records: Iterable[Record], models: Container[str]) -> dict[str, list[Record]]:
    found: dict[str, list[Record]] = {}
    for record in records:
        if record.model in models:
            found.setdefault(record.problem, []).append(record)
    return found


def _folder(kernels: str, target: str) -> str:
    return f"{BANK}/{kernels}/{target}"


def _checksum(record: Record) -> str:
    return hashlib.sha256(json.dumps(vars(record)).encode()).hexdigest()[:16]


def _decode_line(line: bytes) -> Record | None:
    with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError):
        fields = {**json.loads(line)}
        check, fields["tried"] = fields.pop("check"), tuple(fields["tried"])
        record = Record(**fields)
        if (
            check == _checksum(record)
            and all(isinstance(text, str) for text in (*record.subject, record.choice))
            and all(isinstance(text, str) for text in record.tried)
            and all(map(_NAME.fullmatch, (record.kernels, record.target, record.cpu)))
            and 1 <= record.speedup < math.inf
        ):
            return record
    return None
