import errno
import os
import resource
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from graphkiln.runtime.atomic import Drafts, mode_from, replace_file

HALF_WRITTEN = """
import os, sys, time
from pathlib import Path
from graphkiln.runtime.atomic import Drafts

def slowly():
    yield b"new"
    print("writing", flush=True)
    time.sleep(600)

if sys.argv[2] == "named":
    del os.O_TMPFILE
with Drafts() as drafts:
    drafts.write(Path(sys.argv[1], "a"), [b"new"])
    drafts.write(Path(sys.argv[1], "b"), slowly())
"""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs unnamed files")


@pytest.fixture(params=["unnamed", "named"])
def folder(request, tmp_path, monkeypatch):
    """A folder with the file `a`, on a file system with or without unnamed files."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (tmp_path / "a").write_text("old")
    umask = os.umask(0o022)
    yield tmp_path
    os.umask(umask)


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_text() for p in folder.rglob("*")}


def test_files_appear_only_when_all_are_written(folder):
    with Drafts() as drafts:
        drafts.write(folder / "a", [b"n", memoryview(b"ew")])
        drafts.write(folder / "sub/b", [b"b"])
        assert (folder / "a").read_text() == "old" and not (folder / "sub/b").exists()
    assert contents(folder) == {"a": "new", "sub": False, "sub/b": "b"}


def test_a_failed_write_leaves_the_folder_as_it_was(folder):
    def full_disk():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space")

    with pytest.raises(OSError, match="No space"), Drafts() as drafts:
        drafts.write(folder / "a", [b"new"])
        drafts.write(folder / "deep/er/b", full_disk())
    assert contents(folder) == {"a": "old"}


def test_a_failed_rename_undoes_those_before_it(folder):
    with pytest.raises(IsADirectoryError), Drafts() as drafts:
        for name in "abc":
            drafts.write(folder / name, [b"new"])
        (folder / "c").mkdir()
    assert contents(folder) == {"a": "old", "c": False}


def test_data_is_synced_before_its_rename_and_the_folder_after(folder, monkeypatch):
    synced = []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        what = "folder" if stat.S_ISDIR(status.st_mode) else status.st_size
        synced.append((what, (folder / "a").read_text()))

    monkeypatch.setattr(os, "fsync", fsync)
    replace_file(folder / "a", [b"newer"])
    assert synced == [(5, "old"), ("folder", "newer")]


@pytest.mark.parametrize(
    ("old", "source", "new"),
    [
        (None, 0o666, 0o644),
        (None, 0o600, 0o600),
        (None, 0o100440, 0o640),
        (0o600, 0o666, 0o600),
        (0o604, 0o660, 0o600),
        (0o777, 0o666, 0o644),
    ],
)
def test_a_file_is_no_more_readable_than_its_source_or_what_it_replaces(folder, old, source, new):
    if old:
        (folder / "b").touch()
        (folder / "b").chmod(old)
    replace_file(folder / "b", [b"b"], source)
    assert stat.S_IMODE((folder / "b").stat().st_mode) == new


def test_a_staged_file_takes_the_mode_of_its_final_place(folder):
    (folder / "a").chmod(0o600)
    with Drafts() as drafts:
        drafts.write(folder / "staged/a", [b"new"], replaces=folder / "a")
    assert stat.S_IMODE((folder / "staged/a").stat().st_mode) == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give files away")
@pytest.mark.parametrize("may_give_away", [True, False])
def test_another_group_never_gains_access(folder, monkeypatch, may_give_away):
    def refuse(*_):
        raise PermissionError

    os.chown(folder / "a", 1234, 5678)
    (folder / "a").chmod(0o640)
    if not may_give_away:
        monkeypatch.setattr(os, "fchown", refuse)
    replace_file(folder / "a", [b"new"])
    status = (folder / "a").stat()
    wanted = (1234, 5678, 0o640) if may_give_away else (0, os.getegid(), 0o600)
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == wanted


def test_there_may_be_more_drafts_than_descriptors(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len([*Path("/dev/fd").iterdir()]) + 50, limits[1]))
    try:
        with Drafts() as drafts:
            for number in range(100):
                drafts.write(tmp_path / str(number), [b"x"])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert contents(tmp_path) == {str(number): "x" for number in range(100)}


@linux_only
@pytest.mark.parametrize(
    ("drafts", "number"),
    [("named", signal.SIGTERM), ("unnamed", signal.SIGTERM), ("unnamed", signal.SIGKILL)],
)
def test_a_killed_writer_leaves_nothing_behind(tmp_path, drafts, number):
    (tmp_path / "a").write_text("old")
    command = [sys.executable, "-c", HALF_WRITTEN, tmp_path, drafts]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"writing\n"
        writer.send_signal(number)
    assert writer.returncode == -number
    assert contents(tmp_path) == {"a": "old"}


@pytest.mark.parametrize(
    ("permissions", "is_our_group", "mode"),
    [(0o444, False, 0o666), (0o640, True, 0o660), (0o640, False, 0o600), (0o604, True, 0o600)],
)
def test_a_files_mode_lets_nobody_new_read(permissions, is_our_group, mode):
    group = os.getegid() + (not is_our_group)
    assert mode_from(os.stat_result((permissions, 0, 0, 0, 0, group, 0, 0, 0, 0))) == mode
