"""Reading files until all that belong together have been read at one version."""

import os
import traceback
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from graphkiln.pipeline.readers import locations
from graphkiln.pipeline.readers.bucket import BucketFile
from graphkiln.pipeline.readers.disk import DiskFile
from graphkiln.pipeline.readers.file import File
from graphkiln.runtime.errors import GraphKilnError, ModelError, UnreachableError
from graphkiln.store import DamagedError
from graphkiln.store.urls import WEB_SCHEMES, Url

_Part = TypeVar("_Part", bound=Hashable)
_Result = TypeVar("_Result")

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
Progress = Callable[[int, int], object]
"""Hears how many of how many parts have been read."""

_TRIES = 3


class Reading:
    """One try at reading something: the files that it has opened."""

    def __init__(self, commits: dict[tuple[str, str, str], str]) -> None:
        self.files: list[File] = []
        self._commits = commits

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files if file.path]

    def open(self, location: str) -> File:
        self.files.append(self._file_at(location))
        return self.files[-1]

    def open_beside(self, model: File, relative: str) -> File:
        self.files.append(model.beside(relative))
        return self.files[-1]

    def find_changed(self) -> File | None:
        return next((file for file in self.files if file.has_changed(len(self.files) > 1)), None)

    def _file_at(self, location: str) -> File:
        if not locations.is_url(location):
            return DiskFile(location)
        url = Url.parse(location)
        # The clients are imported here, as each takes longer than a cached compile.
        if url.scheme in WEB_SCHEMES:
            from graphkiln.pipeline.readers.web import WebFile

            return WebFile(url)
        if url.scheme == "hf" and url.server != "buckets":
            os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
            from graphkiln.pipeline.readers.hub import HubFile

            return HubFile(url, self._commits)
        return DiskFile(location.partition("://")[2]) if url.scheme == "file" else BucketFile(url)


def read_together(
    readers: Mapping[_Part, Callable[[Reading], _Result]],
    groups: Collection[Collection[_Part]],
    map_parts: Map = map,
    progress: Progress = lambda done, total: None,
) -> dict[_Part, _Result | Exception]:
    """Return what each reader makes of its files, or why it failed. Only a store's faults raise.

    The parts of a group are of one moment: all were found unchanged after the last was read.
    A part that has changed is read again. Each Hub branch is at one commit for all the parts.
    """
    commits: dict[tuple[str, str, str], str] = {}
    readings: dict[_Part, Reading] = {}
    results: dict[_Part, _Result | Exception] = {}

    def read(part: _Part) -> _Result | Exception:
        readings[part] = Reading(commits)
        try:
            return readers[part](readings[part])
        except (UnreachableError, DamagedError):
            raise
        except Exception as error:  # Whatever a torn file does to its reader.
            traceback.clear_frames(error.__traceback__)  # They hold files open, and their bytes.
            error.__context__ = None
            return error

    changed: dict[_Part, File] = {}
    pending = dict.fromkeys(readers)
    for _ in range(_TRIES):
        for part, result in zip(pending, map_parts(read, pending), strict=True):
            results[part] = result
            progress(len(results), len(readers))
        touched = (group for group in groups if any(part in pending for part in group))
        suspects = [*{part: None for group in touched for part in group}]
        found = map_parts(Reading.find_changed, [readings[part] for part in suspects])
        changed = {part: file for part, file in zip(suspects, found, strict=True) if file}
        if not (pending := dict.fromkeys(changed)):
            break
    return results | {part: _restless(file, results[part]) for part, file in changed.items()}


def read_alone(reader: Callable[[Reading], _Result]) -> _Result:
    result = read_together({0: reader}, [[0]])[0]
    if isinstance(result, Exception):
        raise result
    return result


def _restless(file: File, last: object) -> GraphKilnError:
    cause = f" The last time: {last.message}" if isinstance(last, GraphKilnError) else ""
    return ModelError(
        f"{file.shown} changed, or broke off, each of the {_TRIES} times that it was read.{cause}",
        "Try again once it is complete. Writing a new file and renaming it is always safe.",
    )
