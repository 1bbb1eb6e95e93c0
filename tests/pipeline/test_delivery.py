import errno
import os
import stat
from pathlib import Path

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime.errors import RequestError
from tests.commands import command, files_here, save_model

SIDE_FILES = {"fusion_report": True, "save_original": True, "dump_graphs": True}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    yield
    os.umask(umask)


def build(bias, **options):
    save_model("m (float[3] x) => (float[3] y) { y = Add(x, b) }", b=np.float32([bias, 5, 7]))
    return graphkiln.compile("m.onnx", "out/m.kiln", options=options, verify=False)


def written():
    return {name: Path(name).read_bytes() for name in files_here() if name.startswith("out")}


@pytest.mark.parametrize("external_weights", ["off", "own"])
def test_a_disk_that_fills_at_any_file_leaves_the_old_model_whole(monkeypatch, external_weights):
    def fsync(descriptor):
        nonlocal room
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    options = {"external_weights": external_weights, "fusion_report": True, "save_original": True}
    build(2, **options)  # So that the store has nothing to write below.
    build(1, **options)
    before = written()
    monkeypatch.setattr(os, "fsync", fsync)
    for files_that_fit in range(len(before)):
        room = files_that_fit
        with pytest.raises(RequestError, match="No space"):
            build(2, **options)
        assert written() == before


def test_a_private_source_has_private_outputs():
    build(1)
    Path("m.onnx").chmod(0o600)
    graphkiln.compile("m.onnx", "out/m.kiln", options={"external_weights": "own", **SIDE_FILES})
    assert {stat.S_IMODE(Path(name).stat().st_mode) for name in written()} == {0o600}


def test_private_outputs_stay_private():
    build(1, external_weights="own", **SIDE_FILES)
    for name in written():
        Path(name).chmod(0o600)
    build(2, external_weights="own", **SIDE_FILES)
    np.savez("x.npz", x=np.zeros(3, np.float32))
    command("export", "out/m.kiln", "-o", "out/c")
    command("inspect", "out/m.kiln", "--html", "--no-profile", "-o", "out/m.html")
    command("run", "out/m.kiln", "--data", "x.npz", "-o", "out/y.npz")
    assert len(written()) == 14
    assert {stat.S_IMODE(Path(name).stat().st_mode) for name in written()} == {0o600}
