import os
import sys
import threading
import time
from itertools import count

import pytest

from graphkiln.pipeline.formats.sources import capture
from graphkiln.pipeline.readers import disk
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Store, open_store
from tests.source_harness import version, versions_captured, write_version


@pytest.fixture(autouse=True)
def short_rests(monkeypatch):
    monkeypatch.setattr(disk, "_BETWEEN_FILES_SECONDS", 0)


@pytest.fixture
def after_each_file(monkeypatch):
    """Do something each time that a file has been copied into the store."""

    def install(action):
        put_file, numbers = Store.put_file, count(1)
        monkeypatch.setattr(Store, "put_file", lambda *a: (put_file(*a), action(next(numbers)))[0])

    return install


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_model_rewritten_between_its_files_is_read_again(tmp_path, after_each_file, scheme):
    path = write_version(tmp_path, 1)
    after_each_file(lambda number: number == 1 and write_version(tmp_path, 2))
    assert versions_captured(f"{scheme}{path}") == (2, 2)


def test_a_rewrite_shows_though_it_keeps_the_size_and_the_time(tmp_path, after_each_file):
    path, weights = write_version(tmp_path, 1), tmp_path / "w 1.bin"
    before = weights.stat()

    def rewrite(number):
        if number == 2:
            weights.write_bytes(version(3)["w 1.bin"])
            os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    after_each_file(rewrite)
    assert versions_captured(path) == (1, 3)


def test_a_model_that_never_rests_is_refused(tmp_path, after_each_file):
    path = write_version(tmp_path, 1)
    after_each_file(lambda number: write_version(tmp_path, 1 + number))
    with pytest.raises(ModelError, match=r"m\.onnx changed.*each of the 3 times"):
        capture(str(path), open_store())


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux says who has a file open.")
def test_a_writer_that_pauses_half_way_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_BETWEEN_WRITES_SECONDS", 100)
    monkeypatch.setattr(disk, "_PATIENCE_SECONDS", 100)
    path = write_version(tmp_path, 1)
    path.write_bytes(version(2)["m.onnx"])
    file, new = (tmp_path / "w 1.bin").open("r+b", buffering=0), version(2)["w 1.bin"]
    file.write(new[:8])

    def finish():
        time.sleep(0.3)
        with file:
            file.write(new[8:])

    threading.Thread(target=finish).start()
    assert versions_captured(path) == (2, 2)


def test_a_hub_cache_may_share_blobs_between_repositories(tmp_path):
    repository = tmp_path / "models--owner--name"
    snapshot = repository / "snapshots/0123/onnx"
    snapshot.mkdir(parents=True)
    write_version(repository / "blobs", 1)
    shared = write_version(tmp_path / "blobs/ab", 1).with_name("w 1.bin")
    (link := repository / "blobs/etag").symlink_to(shared)
    (snapshot / "m.onnx").symlink_to("../../../blobs/m.onnx")
    (snapshot / "w 1.bin").symlink_to("../../../blobs/etag")
    assert versions_captured(snapshot / "m.onnx") == (1, 1)
    link.unlink()
    link.symlink_to(write_version(tmp_path / "elsewhere", 1))
    with pytest.raises(ModelError, match="outside the model's folder"):
        versions_captured(snapshot / "m.onnx")
