"""Loads native code, and mirrors the structures of kiln.h and services.h."""

import ctypes
import hashlib
import mmap
import os
import sys
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, c_int32, c_int64, c_size_t, c_void_p
from functools import cache

from .errors import ModelError

OK, OUT_OF_MEMORY = 0, -1
REQUEST_OUTPUT = 0  # Any other request is for a framework function.
MAX_THREADS = 256


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("shape", POINTER(c_int64)))


class Context(ctypes.Structure):
    _fields_ = (
        ("services", c_void_p),
        ("workspace", c_void_p),
        ("threads", c_int32),
        ("scratch_slot", c_int32),
        ("profile", c_void_p),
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
    _import_libm()
    if sys.platform == "linux":
        with suppress(OSError):
            return _load_from_memory(code)
    try:
        return _load_from_temporary_file(code)
    except OSError as error:
        raise ModelError(
            f"The model's native code could not be loaded: {error}",
            hint="Check that the folder TMPDIR is writable and not mounted noexec.",
        ) from None


def unload_library(library: ctypes.CDLL) -> None:
    libc().dlclose(c_void_p(library._handle))


def map_file(descriptor: int, size: int) -> int:
    """Map a file read-only. Python's own mmap would hold a descriptor open for every model."""
    start: int = libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor, 0)
    if start == c_void_p(-1).value:
        raise ModelError(
            f"The model cannot be mapped into memory: {os.strerror(ctypes.get_errno())}.",
            hint="Copy it to a local disk, and check the process's limit on address space.",
        )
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
def _import_libm() -> None:
    if sys.platform == "linux":
        ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)


def _load_from_memory(code: bytes) -> ctypes.CDLL:
    # The dynamic loader takes two libraries of one path to be the same, and descriptor numbers
    # come round again. So the path spells the code's digest, in steps that lead nowhere.
    digest = int.from_bytes(hashlib.sha256(code).digest()[:16])
    detour = f"{digest:0128b}".replace("0", "/").replace("1", "./")
    with os.fdopen(os.memfd_create("graphkiln"), "wb") as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")


def _load_from_temporary_file(code: bytes) -> ctypes.CDLL:
    import tempfile  # Slow to import, and seldom needed.

    suffix = hashlib.sha256(code).hexdigest()
    with tempfile.NamedTemporaryFile(prefix="graphkiln-", suffix=suffix) as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name)
