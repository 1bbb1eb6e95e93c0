"""The one writer of outputs. Its files appear whole and together, or not at all."""

import errno
import os
import stat
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from .interrupts import cleaning_up_on_termination

PRIVATE, PUBLIC = 0o600, 0o666

_MOST_UNNAMED = 32  # Each holds a descriptor open.
_WRITEBACK_BYTES = 4 << 20

Chunks = Iterable[bytes | memoryview]


def mode_from(status: os.stat_result) -> int:
    """Return the most that a file made from this one may allow, so that nobody new can read it."""
    if not status.st_mode & stat.S_IRGRP:
        return PRIVATE
    if status.st_mode & stat.S_IROTH:
        return PUBLIC
    return 0o660 if status.st_gid == os.getegid() else PRIVATE


def replace_file(path: Path, chunks: Chunks, mode: int = PUBLIC) -> None:
    with Drafts(mode) as drafts:
        drafts.write(path, chunks)


class Drafts:
    """Files that take their places, in the order written, if the block ends without an error.

    Each is on the disk before it is renamed. It allows other users no more than the umask, `mode`
    and the file that it replaces all do.
    """

    def __init__(self, mode: int = PUBLIC) -> None:
        self._mode = mode
        self._drafts: list[Draft] = []
        self._new_folders: list[Path] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(cleaning_up_on_termination())
        self._cleanup.callback(self._remove_empty_folders)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._cleanup:
            if error_type is None:
                self._commit()

    def write(self, path: Path, chunks: Chunks, replaces: Path | None = None) -> None:
        """Draft a file. `replaces` is its final place, if it is to be moved on from `path`."""
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
        self._new_folders += [folder for folder in path.parents[::-1] if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = Draft(path)
        self._cleanup.callback(draft.discard)
        draft.begin(self._mode, replaces or path)
        for chunk in chunks:
            draft.append(chunk)
        self._add(draft)

    def adopt(self, draft: "Draft") -> None:
        """Take over a file that was drafted earlier."""
        self._cleanup.callback(draft.discard)
        self._add(draft)

    def _add(self, draft: "Draft") -> None:
        draft.sync()
        self._drafts.append(draft)
        if len(self._drafts) > _MOST_UNNAMED:
            draft.finish()

    def _commit(self) -> None:
        for draft in self._drafts:
            draft.finish()
        with ExitStack() as undo:
            for draft in self._drafts:
                if len(self._drafts) > 1:
                    draft.back_up(undo)
                draft.hidden.replace(draft.path)
            undo.pop_all()
        changed = [*(draft.path for draft in self._drafts), *self._new_folders]
        for folder in {path.parent for path in changed}:
            sync_folder(folder)

    def _remove_empty_folders(self) -> None:
        for folder in reversed(self._new_folders):
            with suppress(OSError):
                folder.rmdir()


def sync_folder(folder: Path) -> None:
    """Make the renames in a folder outlast a power cut, where its file system can."""
    with suppress(OSError):
        sync_path(folder)


def sync_path(path: str | Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):  # Then it is not we who wrote it.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


class Draft:
    """On Linux it has no name until it is finished, so that even SIGKILL leaves nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.hidden, self._backup = (
            path.with_name(f".graphkiln-{os.urandom(8).hex()}") for _ in range(2)
        )
        self._descriptor: int | None = None
        self._unsent = 0
        self._early: threading.Thread | None = None
        self._fault: OSError | None = None

    def begin(self, mode: int, replaces: Path, may_be_named: bool = True) -> None:
        try:
            old = replaces.stat()
        except FileNotFoundError:
            old = None
        allowed = mode & (old.st_mode if old else PUBLIC) & PUBLIC | stat.S_IRUSR | stat.S_IWUSR
        self._descriptor = self._create(allowed, may_be_named)
        if old:
            _keep_owners(self._descriptor, old)

    def append(self, chunk: bytes | memoryview) -> None:
        assert self._descriptor is not None
        with open(self._descriptor, "wb", closefd=False) as file:
            self._unsent += file.write(chunk)
        if self._unsent >= _WRITEBACK_BYTES and not (self._early and self._early.is_alive()):
            self._unsent, self._early = 0, threading.Thread(target=self._sync_early)
            self._early.start()

    def sync(self) -> None:
        assert self._descriptor is not None
        os.fsync(self._descriptor)
        if self._early:
            self._early.join()
        if self._fault:
            raise self._fault

    def finish(self) -> None:
        """Give the draft its hidden name, and close it."""
        if self._descriptor is not None and not self.hidden.exists():
            # Only with a folder's descriptor does Python call linkat, which follows /proc's link.
            source = f"/proc/self/fd/{self._descriptor}"
            os.link(source, self.hidden, src_dir_fd=self._descriptor)
        self.close()

    def back_up(self, undo: ExitStack[Any]) -> None:
        if not os.path.lexists(self.path):
            undo.callback(self.path.unlink, missing_ok=True)
            return
        with suppress(OSError):  # Not every file system has hard links.
            self._backup.hardlink_to(self.path)
            undo.callback(self._backup.replace, self.path)

    def discard(self) -> None:
        self.close()
        for leftover in (self.hidden, self._backup):
            leftover.unlink(missing_ok=True)

    def _sync_early(self) -> None:
        """Let the disk work while the rest is written, so that the last sync has little to do."""
        assert self._descriptor is not None
        try:
            os.fsync(self._descriptor)
        except OSError as error:  # The system reports it only once.
            self._fault = error

    def _create(self, mode: int, may_be_named: bool) -> int:
        if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
            with suppress(OSError):  # NFS, for one, has no unnamed files.
                return os.open(self.path.parent, os.O_WRONLY | os.O_TMPFILE, mode)
        if not may_be_named:
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
        return os.open(self.hidden, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def close(self) -> None:
        if self._early:
            self._early.join()
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _keep_owners(descriptor: int, old: os.stat_result) -> None:
    """Permission bits mean the same only for the same group, and only root may keep the user."""
    for user, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, user, group)
    new = os.fstat(descriptor)
    if new.st_gid != old.st_gid and (beyond_others := new.st_mode & 0o070 & ~(new.st_mode << 3)):
        os.fchmod(descriptor, stat.S_IMODE(new.st_mode) & ~beyond_others)
