"""Links a model's generated C with the kernel library, compiling each object only once."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from graphkiln.pipeline.codegen.targets import Target
from graphkiln.pipeline.codegen.toolchain import KERNELS, compile_object, compiler_identity, link
from graphkiln.runtime.cpu import usable_cores
from graphkiln.store import Entry, Key, Store

_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)
_ALWAYS = ("builtins", "services")


def link_model(
    source: str | Sequence[str],
    kernels: Collection[str],
    target: Target,
    store: Store,
    *,
    resident_as: str = "",
) -> bytes:
    """Return a shared library of a model's C, the services and the kernels that they need.

    The kernel `x` is kernels/x.c. Including its header x.h is another way to ask for it.
    A source in several parts is compiled in parallel.
    """
    return link(compile_model(source, kernels, target, store), target, resident_as=resident_as)


def compile_model(
    source: str | Sequence[str], kernels: Collection[str], target: Target, store: Store
) -> list[bytes]:
    """Return the objects that `link_model` links, with those of `source` first."""
    units = [source] if isinstance(source, str) else list(source)
    units += [_read(f"{name}.c") for name in _needed_kernels(units, {*kernels, *_ALWAYS})]
    return _compile_units(units, target, store)


def _needed_kernels(units: Iterable[str], named: Collection[str]) -> list[str]:
    needed = set(named)
    pending = [*units, *(_read(f"{name}.c") for name in named)]
    while pending:
        for header in _headers(pending.pop()):
            name = Path(header).with_suffix("").as_posix()
            if name not in needed and (KERNELS / f"{name}.c").exists():
                needed.add(name)
                pending.append(_read(f"{name}.c"))
    return sorted(needed)


def _compile_units(units: Sequence[str], target: Target, store: Store) -> list[bytes]:
    keys = [_cache_key(unit, target) for unit in units]
    objects = {key: store.get(entry.key) for key in keys if (entry := store.lookup(key))}
    missing = {key: unit for key, unit in zip(keys, units, strict=True) if key not in objects}
    longest_first = sorted(missing, key=lambda key: -len(missing[key]))
    with ThreadPoolExecutor(usable_cores()) as threads:
        compiled = threads.map(lambda key: compile_object(missing[key], target), longest_first)
        for key, code in zip(longest_first, compiled, strict=True):
            store.remember(key, Entry(store.put(code)))
            objects[key] = code
    return [objects[key] for key in keys]


def _cache_key(unit: str, target: Target) -> Key:
    headers = {name: _read(name) for name in _headers(unit)}
    text = json.dumps(["object", compiler_identity(target), unit, headers], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _headers(text: str) -> set[str]:
    """Return the files that `text` includes, directly or not."""
    found: set[str] = set()
    pending = _INCLUDE.findall(text)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += _INCLUDE.findall(_read(name))
    return found


@cache
def _read(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8")
