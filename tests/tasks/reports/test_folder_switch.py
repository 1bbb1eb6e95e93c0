import os
import signal
from itertools import count
from pathlib import Path
from unittest import mock

import pytest

from graphkiln.tasks.reports.folder_switch import HIDDEN, switching

MINE = {"a/notes.txt": "mine", "same/m.kiln": "same"}
OLD = {"report.json": "1", "a/m.kiln": "1", "a/weight/w": "1", "gone/deep/m.kiln": "1"}
NEW = {"report.json": "2", "a/m.kiln": "2", "a/weight/w": "2", "added/m.kiln": "2"}

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def fill(folder):
    for name, text in (OLD | MINE).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def change(folder):
    with switching(folder) as switch:
        for name, text in NEW.items():
            switch.prepare(name).write_text(text)
        switch.commit({*OLD, *NEW}, ())


def contents(folder):
    names = (name for name in OLD | NEW | MINE if (folder / name).exists())
    return {name: (folder / name).read_text() for name in names}


def is_plain(folder):
    return not any(path.is_symlink() or path.name == HIDDEN for path in folder.rglob("*"))


def change_until(folder, step, number):
    """Get a signal just before the given change to the file system. Say whether it came."""
    if (child := os.fork()) == 0:
        try:
            steps = count()

            def signalling(call):
                def run(*arguments, **keywords):
                    if next(steps) == step:
                        os.kill(os.getpid(), number)
                    return call(*arguments, **keywords)

                return run

            for name in ("replace", "link", "symlink", "unlink", "rmdir", "mkdir"):
                setattr(os, name, signalling(getattr(os, name)))
            os.fsync = lambda descriptor: None  # The machine stays up.
            change(folder)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -number)
    return status != 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_wherever_a_writer_dies_the_folder_is_all_old_or_all_new(tmp_path, number):
    seen = set()
    for step in count():
        folder = fill(tmp_path / str(step))
        if not change_until(folder, step, number):
            break
        left = contents(folder)
        assert left in (OLD | MINE, NEW | MINE)
        seen.add(left["report.json"])
        assert is_plain(folder) or number == signal.SIGKILL
        with switching(folder):
            pass
        assert is_plain(folder)
        assert contents(folder) == left
    assert seen == {"1", "2"}
    assert contents(folder) == NEW | MINE
    assert not (folder / "gone").exists()


@pytest.mark.parametrize("missing", [["hardlink_to"], ["hardlink_to", "symlink_to"]])
def test_a_file_system_without_links_gets_the_same_files(tmp_path, missing):
    with mock.patch.multiple(Path, **dict.fromkeys(missing, mock.Mock(side_effect=OSError))):
        change(fill(tmp_path))
    assert contents(tmp_path) == NEW | MINE
    assert is_plain(tmp_path)


def test_a_private_folder_keeps_its_hidden_files_private(tmp_path):
    (fill(tmp_path) / "a").chmod(0o700)
    with switching(tmp_path) as switch:
        assert switch.prepare("a/m.kiln").parent.stat().st_mode & 0o777 == 0o700
