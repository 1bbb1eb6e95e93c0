"""Which compiled files this machine can run, and which of them is best."""

import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from .checksum import file_sha256
from .container import PROVENANCE, Container, FilePath
from .cpu import missing_features
from .description import Description
from .errors import ModelError, RequestError
from .folders import list_variants, reading_one_release

_Result = TypeVar("_Result")

_RECOMPILE = "Compile the model on this machine, or with a --target that it can run."


def check_cpu(path: Path, description: Description) -> None:
    if missing := missing_features(description.cpu_features):
        why = f"but this machine lacks: {', '.join(missing)}"
        if {"x86_64", "aarch64"} & {*missing}:
            why = f"which is another architecture: this machine is {os.uname().machine}"
        elif {"linux", "darwin"} & {*missing}:
            why = f"which is another system: this machine runs {os.uname().sysname}"
        raise ModelError(f"{path} was compiled for {description.target}, {why}.", _RECOMPILE)


def choose_file(place: FilePath) -> Path:
    """Return the file that a user means by a file or by a model's folder."""
    return with_chosen_file(place, None, lambda path: path)


def with_chosen_file(
    place: FilePath, digests: Collection[str] | None, read: Callable[[Path], _Result]
) -> _Result:
    """Choose a file and read it, both from one release.

    Given `digests`, only those of a folder's files count that have one of them.
    """
    path = Path(os.path.expanduser(place))  # noqa: PTH111 (keeps an unknown ~name)

    def choose_and_read() -> _Result:
        is_folder = os.path.isdir(path)  # noqa: PTH112 (never raises)
        return read(_choose_variant(path, digests) if is_folder else path)

    return reading_one_release(path, choose_and_read)


def _choose_variant(folder: Path, digests: Collection[str] | None) -> Path:
    """Choose among files that differ only in their target the most demanding one that runs."""
    paths = list_variants(folder)
    if not paths:
        inner = min(folder.glob("[!.]*/*.kiln"), default=None)
        example = f", such as {inner.parent}" if inner else ""
        raise ModelError(
            f"There is no .kiln file in {folder}.",
            hint=f"Name a .kiln file, or the folder that holds one model's files{example}.",
        )
    if digests is not None and not (paths := [p for p in paths if _digest(p) in digests]):
        raise ModelError(
            f"No .kiln file in {folder} has the SHA-256 {' or '.join(sorted(digests))}.",
            hint="Fetch the files again, or check the digest.",
        )
    variants = {path: _outline(path) for path in paths}
    runnable = {path: d for path, d in variants.items() if not missing_features(d.cpu_features)}
    if not runnable:
        targets = ", ".join(sorted({description.target for description in variants.values()}))
        among = "" if digests is None else " whose digest was given"
        raise ModelError(
            f"This machine runs none of the targets in {folder}{among}: {targets}.",
            _RECOMPILE if digests is None else "Give the digests of all of the model's variants.",
        )
    if len({_apart_from_target(description) for description in variants.values()}) > 1:
        raise RequestError(
            f"The files in {folder} differ in more than their target.",
            hint=f"Name the one to load: {', '.join(path.name for path in runnable)}.",
        )
    return max(runnable, key=lambda path: len(runnable[path].cpu_features))


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    try:
        return file_sha256(path)
    except OSError as error:
        raise ModelError(
            f"Cannot read {path}: {error.strerror}.", "Check its permissions."
        ) from None


def _outline(path: Path) -> Description:
    with Container(path) as container:
        return container.description(skip=PROVENANCE)


def _apart_from_target(description: Description) -> str:
    options = json.loads(description.options) | {"target": None}
    return json.dumps([description.source_sha256, options], sort_keys=True)
