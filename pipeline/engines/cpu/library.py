"""Links a model's generated C with the kernel library, compiling each object only once."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from graphkiln.pipeline.engines.cpu.kernel_files import KERNEL_FILES, read_kernel_file
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.engines.cpu.toolchain import compile_object, compiler_identity, link
from graphkiln.pipeline.fingerprint import remember
from graphkiln.runtime.cpu import usable_cores
from graphkiln.store import Entry, Key, Store

_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)
_ALWAYS = ("builtins", "services")


def link_model(source: str, target: Target, store: Store, *, resident_as: str = "") -> bytes:
    """Return a shared library of some C, the services and the kernels that they need."""
    with compiling([source], target, store) as objects:
        return link(objects(), target, resident_as=resident_as)


@contextmanager
def compiling(
    units: Sequence[str], target: Target, store: Store
) -> Iterator[Callable[[], list[bytes]]]:
    """Start clang on what the store lacks, and give a function that waits for the objects.

    They are those of the units, in order, and then those of the kernels.
    """
    texts = [*units, *_kernel_sources(units)]
    keys = {text: _cache_key(text, target) for text in texts}
    stored = {text: store.get(entry.key) for text in keys if (entry := store.lookup(keys[text]))}

    def make(text: str) -> bytes:
        code = compile_object(text, target)
        remember(keys[text], Entry(store.put(code)), store)
        return code

    threads = ThreadPoolExecutor(usable_cores())
    try:
        longest_first = sorted(keys.keys() - stored.keys(), key=len, reverse=True)
        jobs = {text: threads.submit(make, text) for text in longest_first}
        yield lambda: [stored.get(text) or jobs[text].result() for text in texts]
    finally:
        threads.shutdown(cancel_futures=True)


def _kernel_sources(units: Iterable[str]) -> list[str]:
    """Return the kernels' C, in one order. Including x.h asks for x.c."""
    sources = {name: read_kernel_file(f"{name}.c") for name in _ALWAYS}
    pending = [*units, *sources.values()]
    while pending:
        for header in _headers(pending.pop()):
            name = header.removesuffix(".h")
            if name not in sources and f"{name}.c" in KERNEL_FILES:
                sources[name] = read_kernel_file(f"{name}.c")
                pending.append(sources[name])
    return [sources[name] for name in sorted(sources)]


def _cache_key(unit: str, target: Target) -> Key:
    headers = {name: _digest(name) for name in _headers(unit)}
    text = json.dumps(["object", compiler_identity(target), unit, headers], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _headers(text: str) -> set[str]:
    """Return the files that `text` includes, directly or not."""
    return {file for name in _INCLUDE.findall(text) for file in (name, *_headers_of(name))}


@cache
def _headers_of(name: str) -> set[str]:
    return _headers(read_kernel_file(name))


@cache
def _digest(name: str) -> str:
    return hashlib.sha256(read_kernel_file(name).encode()).hexdigest()
