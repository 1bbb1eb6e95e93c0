"""Who may read and write what a store holds.

A *mode* here is a mask of permission bits, which says how widely a model's files may be read.
A store is *shared* with whoever may write to its top folder. They may use all that it holds,
whatever the umask of the user who wrote it. Anybody else may read only what the mode allows.
"""

import os
import stat
from contextlib import suppress

_GROUP, _OTHERS = 0o060, 0o006


class Access:
    """What a store's top folder hands down."""

    def __init__(self, top: os.PathLike[str]) -> None:
        status = os.stat(top)
        self._permissions, self._group = status.st_mode & 0o777, status.st_gid
        self._sharers = _GROUP if status.st_mode & stat.S_IWGRP else 0
        if status.st_mode & stat.S_IWOTH:
            self._sharers = _GROUP | _OTHERS

    def create_file(self, path: str, flags: int, mode: int) -> int:
        descriptor = os.open(path, flags, mode)
        if self._sharers:
            with suppress(OSError):  # Some file systems keep no modes.
                os.fchmod(descriptor, self._permissions & (mode | self._sharers))
        return descriptor

    def create_folder(self, path: str) -> None:
        os.mkdir(path)
        if self._sharers:
            with suppress(OSError):  # Only a member may give a folder to the group.
                os.chown(path, -1, self._group)
            with suppress(OSError):
                os.chmod(path, self._permissions | stat.S_ISGID)


def widen(path: str, mode: int) -> None:
    """Let a file be read as widely as `mode` and its folder allow, if it is ours to change."""
    with suppress(OSError):
        present = stat.S_IMODE(os.stat(path).st_mode)
        if mode & ~present & 0o044:
            os.chmod(path, present | (mode & os.stat(os.path.dirname(path)).st_mode))
