"""Files on this machine.

A file that stays the same while it is read may still be half written, by a writer that has paused.
So a file must also have been at rest for a while. Only one that was just written is waited for.
"""

import fcntl
import os
import signal
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from graphkiln.pipeline.readers import locations
from graphkiln.pipeline.readers.file import CHUNK_BYTES, File
from graphkiln.runtime.atomic import mode_from

_TICK_SECONDS = 0.02  # Two writes that are closer than this may leave the same time on a file.
_BETWEEN_FILES_SECONDS = 0.5  # An exporter may pause this long between a model's files,
_BETWEEN_WRITES_SECONDS = 2  # and this long within one. It is also the tick of the coarsest disks.
_PATIENCE_SECONDS = 3


class _State(NamedTuple):
    inode: tuple[int, int]
    size: int
    modified_ns: int
    changed_ns: int  # Unlike the time of modification, no program can set it back.

    @property
    def age(self) -> float:
        return abs(time.time_ns() - self.changed_ns) / 1e9  # A file server's clock may be ahead.


class DiskFile(File):
    hint = "Check the file."

    def __init__(self, location: str) -> None:
        self.shown = locations.shown(location)
        self._location = location
        self._place = locations.local(location)
        self._state = _state_of(self._place)
        self._was_at_rest = True

    def beside(self, relative: str) -> "DiskFile":
        return DiskFile(locations.beside(self._location, relative))

    def has_changed(self, has_company: bool) -> bool:
        # An exporter may have removed the file, and be about to write it anew.
        if has_company and (state := self._state or _state_of(self._place.parent)):
            time.sleep(max(0, _BETWEEN_FILES_SECONDS - state.age))
        return not self._was_at_rest or _state_of(self._place) != self._state

    def _chunks(self) -> Iterator[bytes]:
        self._was_at_rest = self._await_rest()
        with self._place.open("rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode):
                self.path, self.mode = self._place, mode_from(status)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def _reason(self, error: Exception) -> str:
        return str(getattr(error, "strerror", None) or error)

    def _await_rest(self) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._state and not _is_at_rest(self._place, self._state):
            if time.monotonic() > deadline:
                return False
            time.sleep(_TICK_SECONDS / 2)
            self._state = _state_of(self._place)
        return True


def _state_of(path: Path) -> _State | None:
    """Return None for what is missing, and for a pipe, which cannot be read again."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return None
    inode = status.st_dev, status.st_ino
    return _State(inode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _is_at_rest(path: Path, state: _State) -> bool:
    if state.age >= _BETWEEN_WRITES_SECONDS:
        return True
    has_whole_seconds = state.changed_ns % 10**9 == 0
    return state.age >= _TICK_SECONDS and not has_whole_seconds and not _is_open_to_write(path)


def _is_open_to_write(path: Path) -> bool:
    """Linux refuses a lease on such a file. Only its owner may ask."""
    if sys.platform != "linux":
        return False
    try:
        with path.open("rb") as file:
            # A writer that came in this instant would otherwise end us with SIGIO.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
