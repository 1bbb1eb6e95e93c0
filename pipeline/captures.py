"""Capturing all that a build reads as one unit: the model, its data and its calibration files."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from graphkiln.pipeline.formats.sources import put_model, save_source
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.option_files import put_samples
from graphkiln.pipeline.options.parse import Resolved
from graphkiln.pipeline.readers import Reading, locations, read_together
from graphkiln.pipeline.readers.reading import Map, Progress
from graphkiln.pipeline.verify.data import capture_data, read_arrays
from graphkiln.runtime.atomic import PUBLIC
from graphkiln.store import Entry, Key, Store

_Name = tuple[str, ...]


@dataclass(frozen=True, repr=False)  # URLs may hold secrets.
class Inputs:
    """Where a build's files are."""

    model: str
    data: str | None = None
    calibration: tuple[tuple[str, str], ...] = ()  # The name in the options, and the location.
    libraries: tuple[Key, ...] = ()  # Their digests: they are loaded where they lie.

    @classmethod
    def of(cls, model: str, data: str | None, resolved: Resolved) -> Self:
        libraries = tuple(resolved.options.get("file_digests", {}).values())
        return cls(model, data, tuple(resolved.calibration.items()), libraries)

    @property
    def are_remote(self) -> bool:
        places = (self.model, self.data or "", *(place for _, place in self.calibration))
        return any(map(locations.is_url, places))


@dataclass(frozen=True)
class Captured:
    source: Entry
    data: Key | None
    samples: Mapping[str, Key]  # The calibration files, by name.
    sha256: str  # Of it all. With nothing but a model, it is the digest that its .kiln records.
    revision: str | None
    mode: int
    paths: tuple[Path, ...]  # The files that were read on this machine.
    extra: str  # The one that converts the model, if any must.

    def complete(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options with the calibration files' digests, by which stages find them."""
        digests = {**options.get("file_digests", {}), **self.samples}
        return (
            {**options, "file_digests": dict(sorted(digests.items()))} if digests else {**options}
        )


@dataclass(frozen=True)
class _Part:
    """Something that has been read. Many builds may share it."""

    keys: Mapping[str, Key]
    paths: list[Path]
    # Of a model only:
    source: Entry = field(default=Entry(""))
    revision: str | None = None
    mode: int = PUBLIC
    extra: str = ""


def capture_all(
    wanted: Iterable[Inputs],
    store: Store,
    map_parts: Map = map,
    progress: Progress = lambda done, total: None,
) -> dict[Inputs, Captured | Exception]:
    """Capture the files of many builds, or say why not. What they share is read once."""
    groups = {inputs: _readers(inputs, store) for inputs in dict.fromkeys(wanted)}
    readers = {name: reader for group in groups.values() for name, reader in group.items()}
    parts = read_together(readers, groups.values(), map_parts, progress)
    return {
        inputs: _assemble(inputs, [parts[name] for name in group])
        for inputs, group in groups.items()
    }


def capture_inputs(inputs: Inputs, store: Store) -> Captured:
    captured = capture_all([inputs], store)[inputs]
    if isinstance(captured, Exception):
        raise captured
    return captured


def _readers(inputs: Inputs, store: Store) -> dict[_Name, Callable[[Reading], _Part]]:
    readers: dict[_Name, Callable[[Reading], _Part]] = {
        ("model", inputs.model): partial(_read_model, inputs.model, store)
    }
    if inputs.data is not None:
        readers["data", inputs.data] = partial(_read_data, inputs.data, store)
    for name, location in inputs.calibration:
        readers["calibration", name, location] = partial(_read_samples, name, location, store)
    return readers


def _read_model(location: str, store: Store, reading: Reading) -> _Part:
    source = put_model(location, store, reading)
    mode = PUBLIC
    for file in reading.files:
        mode &= file.mode
    entry, revision = save_source(source, store), reading.files[0].revision
    store.restricted(mode).open_up(entry.needs)
    extra = find_format(source.format).extra
    return _Part({"model": source.sha256}, reading.paths, entry, revision, mode, extra)


def _read_data(location: str, store: Store, reading: Reading) -> _Part:
    arrays = read_arrays(reading.open(location))
    return _Part({"data": capture_data(arrays, store)}, reading.paths)


def _read_samples(name: str, location: str, store: Store, reading: Reading) -> _Part:
    return _Part(put_samples(name, location, store, reading), reading.paths)


def _assemble(inputs: Inputs, results: list[_Part | Exception]) -> Captured | Exception:
    parts = []
    for result in results:
        if isinstance(result, Exception):
            return result
        parts.append(result)
    model, *others = parts
    data = None if inputs.data is None else others.pop(0).keys["data"]
    samples = {name: key for part in others for name, key in part.keys.items()}
    digests = [key for part in parts for key in part.keys.values()] + [*inputs.libraries]
    sha256 = hashlib.sha256(json.dumps(digests).encode()).hexdigest() if digests[1:] else digests[0]
    paths = tuple(path for part in parts for path in part.paths)
    return Captured(
        model.source, data, samples, sha256, model.revision, model.mode, paths, model.extra
    )
