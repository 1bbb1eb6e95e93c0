"""Capturing a source model: its files go into the store, so that later edits cannot reach a job."""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from graphkiln.pipeline.formats import foreign
from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.table import FORMATS
from graphkiln.pipeline.readers import Reading, read_alone
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Entry, Key, Store

_RECORD_VERSION = 1


def capture(location: str, store: Store) -> Entry:
    """Store one version of the model at a path or URL, with the files that it refers to."""
    return save_source(read_alone(lambda reading: put_model(location, store, reading)), store)


def put_model(location: str, store: Store, reading: Reading) -> Source:
    def put_beside(names: Iterable[str], role: str, optional: bool = False) -> dict[str, Key]:
        keys = {}
        for name in names:
            other = reading.open_beside(file, name)
            try:
                keys[name] = other.put(
                    store, role, check_head=partial(foreign.refuse_pointer, name=other.shown)
                )
            except ModelError:
                if not (optional and other.is_missing):
                    raise
        return keys

    for each in FORMATS:
        location = each.locate(location)
    file = reading.open(location)
    foreign.refuse_by_name(file.shown)
    model = file.put(store, "The model", check_head=partial(_refuse_foreign, name=file.shown))
    found = next(each for each in FORMATS if each.recognises(store.map(model), file.shown))
    return found.capture(model, file.shown, put_beside, store)


def save_source(source: Source, store: Store) -> Entry:
    record = json.dumps({"version": _RECORD_VERSION, **_encode(source)}, sort_keys=True)
    entry = Entry(store.put(record.encode()), source.keys)
    # Its digest is the key of no object, so `find_source` needs a way to it.
    if source.files and not source.conversion:
        store.remember(source.sha256, entry)
    return entry


def find_source(sha256: str, like: Source, store: Store) -> Key:
    """Return the source that a .kiln file records, or `like` if the store no longer has that."""
    if not like.made(sha256):
        if entry := store.lookup(sha256):
            return entry.key
        if store.check(sha256):
            like = replace(like, model=sha256, conversion=None)
    return save_source(like, store).key


def load_source(key: Key, store: Store) -> Source:
    record = json.loads(store.get(key))
    if record["version"] != _RECORD_VERSION:
        raise ModelError(
            f"The model was captured by a newer GraphKiln, in version {record['version']} of the "
            f"format. This one reads version {_RECORD_VERSION}.",
            "Upgrade GraphKiln here, or submit the model again from this release.",
        )
    return _decode(record)


def _encode(source: Source) -> dict[str, Any]:
    """A source without a conversion has the record, and so the key, that it has always had."""
    return {name: value for name, value in asdict(source).items() if value is not None}


def _decode(record: dict[str, Any]) -> Source:
    conversion = _decode(record["conversion"]) if record.get("conversion") else None
    version = record.get("framework_version", "")
    ranges = {name: (low, high) for name, (low, high) in (record.get("ranges") or {}).items()}
    fields = record["format"], record["model"], record["files"], version
    return Source(*fields, conversion, ranges or None)


def _refuse_foreign(head: bytes, name: str) -> None:
    if not any(head.startswith(each.magic) for each in FORMATS):
        foreign.refuse_by_head(head, name)
