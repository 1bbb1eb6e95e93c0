"""Where users' files are: at a path, or at a URL of any scheme that fsspec knows."""

import glob
import os
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

from graphkiln.runtime.errors import ModelError
from graphkiln.store.urls import WEB_SCHEMES, Url, redact
from graphkiln.store.urls import is_url as is_url

_REPOSITORY = re.compile(r"/([^/@]+)(@(refs/(pr|convert)/)?[^/]+)?")
_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


def local(location: str) -> Path:
    """Expand a leading ~, unless it names no user: then it is part of a file's name."""
    return Path(location if "\0" in location else os.path.expanduser(location))  # noqa: PTH111


def shown(location: str) -> str:
    """Return a location fit for messages and records: as text, and without a URL's secrets."""
    return as_text(Url.parse(location).shown if is_url(location) else redact(location))


def as_text(name: str) -> str:
    """Read as Latin-1 the bytes of a name that are not UTF-8, so that it can be written down."""
    return name.translate(_LATIN_1)


def repository_name(location: str) -> str | None:
    """Return NAME, if the location is hf://OWNER/NAME or hf://OWNER/NAME@REVISION."""
    url = Url.parse(location)
    found = is_url(location) and url.scheme == "hf" and _REPOSITORY.fullmatch(url.path)
    return found[1] if found else None


def inner_path(model: str, relative: str) -> str:
    """Check the name of a file that a model refers to: it must be in its folder, or below."""
    path = PurePosixPath(os.path.normpath(relative.replace("\\", "/")))
    if ".." in path.parts or PureWindowsPath(relative).anchor or "\0" in relative:
        raise _outside(model, relative)
    return str(path)


def beside(model: str, relative: str) -> str:
    """Locate a file that a model on this machine refers to. No link may lead out of its folder."""
    file = local(model)
    path = file.parent / inner_path(model, relative)
    folder = file.parent.resolve()
    folders = (folder, file.resolve().parent, *_hub_blobs(folder))
    if not any(map(path.resolve().is_relative_to, folders)):
        raise _outside(model, relative)
    return str(path)


def is_pattern(location: str) -> bool:
    if not is_url(location):
        return glob.has_magic(location)
    url = Url.parse(location)
    return url.scheme not in WEB_SCHEMES and glob.has_magic(url.path)


def find_urls(pattern: Url) -> list[str]:
    """Return the URLs that match a pattern now. Each has the pattern's login and query."""
    system, path = pattern.open_file_system()
    path = path.removesuffix(f"?{pattern.query}")
    start = pattern.shown.removesuffix(path.lstrip("/"))  # With a server, if paths leave it out.
    found = (
        system.unstrip_protocol(name) if start == pattern.shown else start + name.lstrip("/")
        for name in system.glob(path)
    )
    urls = map(Url.parse, found)
    return [replace(url, login=pattern.login, query=pattern.query).whole for url in urls]


def _hub_blobs(folder: Path) -> list[Path]:
    """A snapshot in the Hub's cache links to its repository's blobs, and to shared ones."""
    repositories = [
        snapshots.parent
        for snapshots in folder.parents
        if snapshots.name == "snapshots" and "--" in snapshots.parent.name
    ]
    return [home / "blobs" for found in repositories for home in (found, found.parent)]


def _outside(model: str, relative: str) -> ModelError:
    return ModelError(
        f"{shown(model)} keeps its weights in {relative!r}, outside the model's folder.",
        "Only files in that folder are read. Save the model again with its data beside it.",
    )
