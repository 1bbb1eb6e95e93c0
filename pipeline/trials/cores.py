"""Sharing a machine's cores, so that timed work has one to itself.

All of a user's workers and local searches lock bytes of one file, two bytes for each core. Timed
work marks a core as *wanted*, and starts once it alone *uses* it. Other work uses all the cores
that nobody wants, and moves off one that becomes wanted. The system drops a dead process's locks.

Only Linux can keep a process to some cores. Elsewhere, all work shares them all.
"""

import fcntl
import os
import struct
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

RETRY_SECONDS = 0.01

_PATIENCE_SECONDS = 600  # Whoever keeps a core for longer may be frozen, and then work shares it.
_WANTED, _USED = 0, 1

_Core = tuple[int, ...]
"""A physical core's logical CPUs, which compete for its units."""


class CoreClaim:
    """The cores of one process, and of those that it starts, for one piece of work."""

    def __init__(self, pid: int, alone: bool) -> None:
        self._pid, self._alone = pid, alone
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        self._wanted: _Core | None = None
        self._used: set[_Core] = set()
        path = Path(tempfile.gettempdir(), f"graphkiln-{os.getuid()}.cores")
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    @property
    def is_crowded(self) -> bool:
        """Whether it wants a core of its own where that can be had, and has none."""
        return sys.platform == "linux" and self._alone and not self._used

    def update(self) -> bool:
        """Move the process to its cores, and say whether it may work. Call this as it works too."""
        if sys.platform != "linux":
            return True
        if self._alone:
            self._take_one()
        else:
            self._take_unwanted()
        return bool(self._used) or time.monotonic() > self._deadline

    def release(self) -> None:
        if sys.platform == "linux":  # Closing is not enough: a fork may hold the file open.
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _flock(fcntl.F_UNLCK, 0, 0))
        os.close(self._file)

    def _take_one(self) -> None:
        if self._used:
            return
        if self._wanted:  # Another core may have become free sooner.
            self._lock(fcntl.F_UNLCK, self._wanted, _WANTED)
        cores = sorted(_cores(), key=lambda core: (self._is_locked(core, _USED), -core[0]))
        self._wanted = next((c for c in cores if self._lock(fcntl.F_WRLCK, c, _WANTED)), None)
        if self._wanted and self._lock(fcntl.F_WRLCK, self._wanted, _USED):
            self._move_to({self._wanted})

    def _take_unwanted(self) -> None:
        unwanted = (core for core in _cores() if not self._is_locked(core, _WANTED))
        cores = {core for core in unwanted if self._lock(fcntl.F_RDLCK, core, _USED)}
        if cores and cores != self._used:  # Work that has started keeps its last cores.
            self._move_to(cores)

    def _move_to(self, cores: set[_Core]) -> None:
        _confine(self._pid, {cpu for core in cores for cpu in core} & os.sched_getaffinity(0))
        for core in self._used - cores:
            self._lock(fcntl.F_UNLCK, core, _USED)
        self._used = cores

    def _lock(self, kind: int, core: _Core, role: int) -> bool:
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _flock(kind, 2 * core[0] + role))
        except BlockingIOError:
            return False
        return True

    def _is_locked(self, core: _Core, role: int) -> bool:
        found = fcntl.fcntl(
            self._file, fcntl.F_OFD_GETLK, _flock(fcntl.F_WRLCK, 2 * core[0] + role)
        )
        return bool(struct.unpack_from("h", found)[0] != fcntl.F_UNLCK)


def _flock(kind: int, start: int, length: int = 1) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)


def _cores() -> list[_Core]:
    return sorted({_core_of(cpu) for cpu in os.sched_getaffinity(0)})


@cache
def _core_of(cpu: int) -> _Core:
    with suppress(OSError):  # A sandbox may hide the topology.
        text = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings").read_text()
        mask = int(text.replace(",", ""), 16)
        return tuple(bit for bit in range(mask.bit_length()) if mask >> bit & 1)
    return (cpu,)


def _confine(pid: int, cpus: set[int]) -> None:
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        if os.sched_getaffinity(pid) == cpus:
            return
        head = psutil.Process(pid)
        for process in [head, *head.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                for thread in process.threads():
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, cpus)
