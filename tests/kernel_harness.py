"""Calls the kernel library's C functions through ctypes, on buffers that trap stray accesses.

    library = build("gemm")
    a = guarded(np.ones((3, 5), np.float32))
    with context(threads=2) as kiln:
        library.some_kernel(kiln, pointer(a), ctypes.c_int64(3))

GRAPHKILN_TEST_TARGET names the target under test; the default is `host`.
"""

import ctypes
import mmap
import os
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np

from graphkiln.pipeline.engines.cpu.library import link_model
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.runtime import native
from graphkiln.runtime.features import AMX
from graphkiln.store import open_store

TARGET = find_target(os.environ.get("GRAPHKILN_TEST_TARGET", "host"))

_V4 = find_target("x86-64-v4")
_PLAIN, _ABSENT = TARGET, ()
if TARGET.architecture != "x86_64":  # Arm's dot products have four lanes, and AMX is assembly.
    _PLAIN, _ABSENT = replace(TARGET.base or TARGET, assumed=()), AMX
_STAND_IN = replace(
    _V4,
    name=TARGET.name,
    cpu_features=_PLAIN.cpu_features,
    flags=TARGET.flags,
    traits=tuple(x for x in (*_V4.traits, "avx512f") if x not in (*TARGET.cpu_features, *_ABSENT)),
)
SIXTEEN_LANES = _V4 if TARGET.lanes == _V4.lanes else _STAND_IN
"""The AVX-512 tiles and methods, compiled for the instructions that this machine has."""
NARROW = find_target("x86-64-v3") if TARGET.lanes == _V4.lanes else _PLAIN
"""A target with fewer lanes that this machine runs."""


@cache
def build(*kernels, source="", target=TARGET):
    """Load these kernels and any extra C, with every function that is not static exported."""
    visible = replace(target, flags=(*target.flags, "-fvisibility=default"))
    headers = "".join(f'#include "{name}.h"\n' for name in kernels)
    return native.load_library(link_model(headers + source, visible, open_store()))


@contextmanager
def context(threads=1):
    """Yield a real `kiln_context *`, without the output and framework services."""
    services = native.Services(build())
    opened = services.open_context(threads, threads, native.Answer(), None)
    try:
        yield opened
    finally:
        services.close_context(opened)


def guarded(array, *, front=False):
    """Copy an array so that it ends at a forbidden page, or with `front` starts after one."""
    array = np.asarray(array)
    page = mmap.PAGESIZE
    span = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, span + 2 * page), np.uint8)
    memory[:] = 0xFF  # NaN as a float, for strays on the side that has no guard.
    for guard in (0, page + span):
        address = ctypes.c_void_p(memory.ctypes.data + guard)
        assert native.libc().mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if front else page + span - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def pointer(array):
    """Return the address of an array, or null for None. The caller keeps the array alive."""
    return ctypes.c_void_p(None if array is None else array.ctypes.data)
