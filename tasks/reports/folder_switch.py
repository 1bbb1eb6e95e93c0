"""Changing many files of a folder at once, while others read them.

At rest the folder holds plain files. For a change, a hidden folder gets the new files in `new/`,
hard links to the present ones in `old/`, and a symbolic link `current` to `old/`. Each file that is
to change then becomes a link through `current`, which alters nothing that a reader sees. One rename
points `current` at `new/`. Last, the links become plain files again.

So wherever a writer is killed, the folder reads as all old or all new, and the next one tidies up.
"""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphkiln.runtime.atomic import sync_folder
from graphkiln.runtime.interrupts import cleaning_up_on_termination
from graphkiln.tasks.reports.file_names import REPORT

HIDDEN = ".graphkiln-sync"


class Switch:
    """Files are named by their paths in the folder. Write the new ones under `new`, and commit."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._hidden = folder / HIDDEN
        self.new, self.scratch = self._hidden / "new", self._hidden / "scratch"
        self._old, self._current = self._hidden / "old", self._hidden / "current"

    def prepare(self, name: str) -> Path:
        """Return where to write the new version of a file."""
        self._mirror_folders(self.new, name)
        return self.new / name

    def commit(self, names: Collection[str], companions: Iterable[str]) -> None:
        """Replace these files by those under `new`, and remove the ones that are not there.

        `companions` are present files that an old model looks for beside itself.
        """
        for name in names:
            if (self.folder / name).is_dir():
                raise IsADirectoryError(0, f"{name} is a folder")
        try:
            self._current.symlink_to(self._old.name)
        except OSError:  # As on FAT, and on some network drives.
            self._move_one_by_one(names)
            return
        for name in {*names, *companions}:
            if (self.folder / name).is_file():
                self._mirror_folders(self._old, name)
                _link((self.folder / name).resolve(), self._old / name)
        _sync_folders(self.folder, _walk(self._hidden))
        for name in reversed(_report_last(names)):
            place = self.folder / name
            place.parent.mkdir(parents=True, exist_ok=True)
            self._point(place, os.path.relpath(self._current / name, place.parent.resolve()))
        _sync_folders(self.folder, (self.folder / name for name in names))
        self._point(self._current, self.new.name)
        sync_folder(self._hidden)

    def settle(self) -> None:
        """Make plain files of whichever side is current, and remove the hidden folder."""
        if not self._hidden.exists():
            return
        sides = (self._old, self.new)
        names = {str(path.relative_to(side)) for side in sides for path in _walk(side)}
        places = [self.folder / name for name in _report_last(names)]
        links = [p for p in places if p.is_symlink() and HIDDEN in p.readlink().parts]
        for place in links:
            if place.exists():
                _link(place.resolve(), draft := self._draft())
                draft.replace(place)
            else:
                self._remove(place)
        _sync_folders(self.folder, links)
        shutil.rmtree(self._hidden)

    def _move_one_by_one(self, names: Collection[str]) -> None:
        dropped = {name for name in names if not (self.new / name).exists()}
        for name in _report_last(set(names) - dropped):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.new / name).replace(self.folder / name)
        for name in dropped:
            self._remove(self.folder / name)
        _sync_folders(self.folder, (self.folder / name for name in names))

    def _mirror_folders(self, side: Path, name: str) -> None:
        """A hidden file is reached by just those who may enter its real folder."""
        for parent in reversed(Path(name).parents):
            if not (side / parent).exists():
                (side / parent).mkdir(parents=True)
                with suppress(OSError):  # There is none yet, or we are not in its group.
                    shutil.copymode(self.folder / parent, side / parent)
                    os.chown(side / parent, -1, (self.folder / parent).stat().st_gid)

    def _point(self, link: Path, target: str) -> None:
        (draft := self._draft()).symlink_to(target)
        draft.replace(link)

    def _draft(self) -> Path:
        return self._hidden / os.urandom(8).hex()

    def _remove(self, place: Path) -> None:
        place.unlink(missing_ok=True)
        with suppress(OSError):  # It has other files.
            for parent in place.relative_to(self.folder).parents[:-1]:
                (self.folder / parent).rmdir()


@contextmanager
def switching(folder: Path) -> Iterator[Switch]:
    """Wait for any other writer of the folder, and leave no hidden file however the block ends."""
    switch = Switch(folder.resolve())
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with cleaning_up_on_termination():
            try:
                switch.settle()
                yield switch
                switch.settle()
            except BaseException:  # A signal may have come in the midst of settling.
                switch.settle()
                raise
    finally:
        os.close(descriptor)


def _report_last(names: Iterable[str]) -> list[str]:
    """The report is a link for longer than any model, so a reader sees in it that all is astir."""
    return sorted(names, key=lambda name: (name == REPORT, name))


def _link(file: Path, name: Path) -> None:
    try:
        name.hardlink_to(file)
    except OSError:  # It is another user's, or the file system has no hard links.
        shutil.copy2(file, name)
        with name.open("rb") as copy:
            os.fsync(copy.fileno())


def _walk(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _sync_folders(top: Path, files: Iterable[Path]) -> None:
    for folder in {parent for file in files for parent in file.relative_to(top).parents}:
        sync_folder(top / folder)
