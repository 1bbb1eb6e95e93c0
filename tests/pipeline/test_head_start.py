import errno
import hashlib
import os
import stat
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from graphkiln import api
from graphkiln.atc.resolve import resolve_options
from graphkiln.runtime.atomic import Draft, replace_file
from graphkiln.runtime.errors import GraphKilnError
from graphkiln.store import Store, open_store
from tests.commands import save_model

OUTPUT = Path("out/m.kiln")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    OUTPUT.parent.mkdir()
    weights = np.random.default_rng().standard_normal(2 << 20, np.float32)  # Never cached.
    save_model("m (float[2097152] x) => (float[2097152] y) { y = Add(x, b) }", b=weights)


def build(**keywords):
    built = api.build("m.onnx", OUTPUT, resolve_options(), **{"verify": False, **keywords})
    assert hashlib.sha256(OUTPUT.read_bytes()).hexdigest() == built.sha256
    assert not OUTPUT.samefile(open_store().path(built.sha256))
    assert [*OUTPUT.parent.iterdir()] == [OUTPUT]


def fail(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has files without a name.")
def test_a_new_model_is_not_read_back_from_the_store(monkeypatch):
    monkeypatch.setattr(Store, "stream", fail)
    build()


@pytest.mark.parametrize("failing", [0, 1, 3])
def test_after_a_fault_the_model_comes_from_the_store(monkeypatch, failing):
    append, calls = Draft.append, iter(range(1000))
    monkeypatch.setattr(
        Draft, "append", lambda *a: fail() if next(calls) == failing else append(*a)
    )
    build()


def test_a_model_that_is_refused_later_leaves_nothing():
    def refuse(stage):
        if stage == "verify":
            assert not any(OUTPUT.parent.iterdir())
            raise GraphKilnError("It differs.")

    with pytest.raises(GraphKilnError, match="differs"):
        build(verify=True, announce=refuse)
    assert not any(OUTPUT.parent.iterdir())


def test_an_output_that_is_made_private_during_the_build_stays_private():
    OUTPUT.touch()
    OUTPUT.chmod(0o644)
    build(verify=True, announce=lambda stage: stage == "verify" and OUTPUT.chmod(0o600))
    assert stat.S_IMODE(OUTPUT.stat().st_mode) == 0o600


def test_a_fault_that_only_an_early_sync_hears_is_not_lost(monkeypatch):
    caller = threading.current_thread()
    monkeypatch.setattr(os, "fsync", lambda _: threading.current_thread() is caller or fail())
    with pytest.raises(OSError, match="No space"):
        replace_file(OUTPUT, [bytes(8 << 20)])
    assert not any(OUTPUT.parent.iterdir())
