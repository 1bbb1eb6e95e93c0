"""Which compiler this is: a hash of its files and its libraries' versions, in every cache key."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphkiln import __version__
from graphkiln.store import Entry, Key, Store

LIBRARIES = ("ml-dtypes", "numpy", "onnx", "onnxruntime", "protobuf", "ziglang")
_MODULES = ("ml_dtypes", "numpy", "onnx", "onnxruntime", "google.protobuf", "ziglang")  # Theirs.
_PACKAGE = Path(__file__).parents[1]
_SUFFIXES = (".py", ".c", ".h", ".csv", ".proto")

_Stamps = dict[str, tuple[int, int] | None]


def compiler_fingerprint() -> str:
    return _survey()[0]


def kernels_fingerprint() -> str:
    """Return the part of it on which a kernel's speed depends: the CPU engine, and clang."""
    return _survey()[2]


def installation_stamp() -> str:
    """Return what changes whenever the fingerprint may have, and is ten times as quick to find."""
    libraries = [spec.origin for spec in map(find_spec, _MODULES) if spec and spec.origin]
    states = map(os.stat, (*_own_files(), *libraries))
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in states]
    return hashlib.sha256(repr([__version__, stamps]).encode()).hexdigest()


def compiler_has_changed() -> bool:
    """Say whether the compiler's files were replaced after this process took its fingerprint.

    Kernels and lazily imported modules are read late, so such a process is of no one version.
    """
    return _any_changed(_survey()[1])


def library_version(name: str) -> str:
    """`metadata.version` would parse each library's whole description as an e-mail."""
    from importlib import metadata  # It is slow to import, and `--help` needs no fingerprint.

    found = metadata.distribution(name)
    match = re.search(r"(?m)^Version: (\S+)", found.read_text("METADATA") or "")
    return match[1] if match else found.version


def cache_key(*parts: Any) -> Key:
    """Return the key under which this compiler remembers what it makes of `parts`."""
    text = json.dumps([compiler_fingerprint(), *parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def remember(key: Key, entry: Entry, store: Store) -> None:
    """Cache a result, unless this process may have read files of another version for it."""
    others = (path for path in _survey()[1] if not path.endswith(".py"))
    if not (_modules_have_changed(len(sys.modules)) or _any_changed(others)):
        store.remember(key, entry)


@cache
def _modules_have_changed(imported: int) -> bool:
    """Python's files matter only as they are imported. A look at all takes a millisecond."""
    return compiler_has_changed()


def _any_changed(paths: Iterable[str]) -> bool:
    stamps = _survey()[1]
    return any(_stamp(path) != stamps[path] for path in paths)


@cache
def _survey() -> tuple[str, _Stamps, str]:
    digest = hashlib.sha256(__version__.encode())  # Which every .kiln records.
    kernels = hashlib.sha256(library_version("ziglang").encode())
    stamps: _Stamps = {}
    for path in _own_files():
        stamps[path] = _stamp(path)
        name = path.removeprefix(f"{_PACKAGE}/")
        with open(path, "rb", buffering=0) as content:  # noqa: PTH123 (hundreds of files)
            digest.update(file := name.encode() + hashlib.sha256(content.readall()).digest())
        if name.startswith("pipeline/engines/cpu/"):
            kernels.update(file)
    for library in LIBRARIES:
        digest.update(f"{library} {library_version(library)}".encode())
    return digest.hexdigest(), stamps, kernels.hexdigest()[:16]


def _own_files() -> Iterator[str]:
    for top in ("pipeline", "runtime"):
        for folder, inner, names in os.walk(_PACKAGE / top):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            yield from (
                f"{folder}/{n}" for n in sorted(names) if n.endswith(_SUFFIXES) and n[0] != "."
            )


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (hundreds of files, at every stage)
    except FileNotFoundError:
        return None
    return status.st_mtime_ns, status.st_size
