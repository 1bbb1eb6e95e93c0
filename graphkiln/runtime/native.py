"""Loads native code, and mirrors the structures of kiln.h and services.h."""

import ctypes
import errno
import hashlib
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import CFUNCTYPE, POINTER, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import TypeVar

from .errors import ModelError

OK, OUT_OF_MEMORY = 0, -1
REQUEST_OUTPUT, REQUEST_FRAMEWORK, REQUEST_POLL = range(3)
MAX_THREADS = 256

_MFD_CLOEXEC = 1

_Loaded = TypeVar("_Loaded")


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("shape", POINTER(c_int64)))


class Context(ctypes.Structure):
    _fields_ = (
        ("services", c_void_p),
        ("workspace", c_void_p),
        ("threads", c_int32),
        ("scratch_slot", c_int32),
        ("profile", c_void_p),
        # Since version 2.
        ("tallies", c_void_p),
        ("run", c_int64),
        ("poll_nanoseconds", c_int64),
    )


class Request(ctypes.Structure):
    _fields_ = (
        ("host", c_void_p),
        ("kind", c_int32),
        ("index", c_int32),
        ("inputs", POINTER(Tensor)),
        ("outputs", POINTER(Tensor)),
        ("status", c_int32),
    )


Answer = CFUNCTYPE(None, POINTER(Request))


class Services:
    """The thread pool and the workspaces. It keeps its library loaded for good."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.version: int = library.kiln_services_version()
        self.open_context = library.kiln_context_open
        self.open_context.restype = POINTER(Context)
        self.open_context.argtypes = (c_int32, c_int32, Answer, c_void_p)
        self.close_context = library.kiln_context_close
        self.close_context.restype = None


_services: dict[int, Services] = {}


def shared_services(library: ctypes.CDLL, code: bytes) -> Services:
    """Return the process's services, which come from the first model that has this version."""
    version = library.kiln_services_version()
    if version not in _services:
        _services.setdefault(version, Services(load_library(code)))
    return _services[version]


def load_library(code: bytes) -> ctypes.CDLL:
    """Load a shared library from memory."""
    libm()  # The code is not linked against it, and expects to find it loaded.
    return _through_file(code, ctypes.CDLL)


def unload_library(library: ctypes.CDLL) -> None:
    libc().dlclose(c_void_p(library._handle))


@contextmanager
def executable(code: bytes) -> Iterator[int]:
    """Yield the address of machine code.

    It is mapped from a file, as a library is: hardened services may not run memory that they wrote.
    """

    def map_code(path: str) -> int:
        with Path(path).open("rb") as file:
            return map_memory(len(code), mmap.PROT_READ | mmap.PROT_EXEC, file.fileno())

    start = _through_file(code, map_code)
    try:
        yield start
    finally:
        unmap(start, len(code))


def map_memory(size: int, access: int, descriptor: int = -1) -> int:
    """Map a file, or new memory. Python's own mmap would hold a descriptor open for every model."""
    flags = mmap.MAP_PRIVATE | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
    start: int = libc().mmap(None, size, access, flags, descriptor, 0)
    if start == c_void_p(-1).value:
        raise _last_error()
    return start


def unmap(start: int, size: int) -> None:
    libc().munmap(c_void_p(start), c_size_t(size))


@cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = c_void_p
    library.mmap.argtypes = (c_void_p, c_size_t, c_int32, c_int32, c_int32, c_int64)
    return library


@cache
def libm() -> ctypes.CDLL:
    return ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL) if sys.platform == "linux" else libc()


def _through_file(code: bytes, load: Callable[[str], _Loaded]) -> _Loaded:
    """Give `load` the path of a file that holds the code, in memory if the system allows."""
    digest = hashlib.sha256(code).digest()
    with suppress(OSError), _file_in_memory(code, digest) as path:
        return load(path)
    import tempfile  # Slow to import, and seldom needed.

    try:
        with tempfile.NamedTemporaryFile(prefix="graphkiln-", suffix=digest.hex()) as file:
            file.write(code)
            file.flush()
            return load(file.name)
    except OSError as error:
        raise ModelError(
            f"Native code could not be loaded: {error}",
            hint="Check that the folder TMPDIR is writable and not mounted noexec.",
        ) from None


@contextmanager
def _file_in_memory(code: bytes, digest: bytes) -> Iterator[str]:
    # Pythons that were built for an old glibc, as conda-forge's are, have no os.memfd_create.
    if not hasattr(libc(), "memfd_create"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if (descriptor := libc().memfd_create(b"graphkiln", _MFD_CLOEXEC)) < 0:
        raise _last_error()
    # The dynamic loader takes two libraries of one path to be the same, and descriptor numbers
    # come round again. So the path spells the code's digest, in steps that lead nowhere.
    detour = f"{int.from_bytes(digest[:16]):0128b}".replace("0", "/").replace("1", "./")
    with os.fdopen(descriptor, "wb") as file:
        file.write(code)
        file.flush()
        yield f"/proc/self/fd/{detour}{descriptor}"


def _last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))
