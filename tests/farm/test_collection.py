"""`cache gc` at the worst moments, and `cache verify`."""

import os
import threading
import time
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

import graphkiln
from benchmarks.farm_rig import until, write_model
from graphkiln.farm.client import open_farm
from graphkiln.store import open_store, pins, upkeep
from graphkiln.tasks.records import retention
from tests.support import parse

EVERYTHING = "cache", "gc", "--max-size", "0", "--min-age", "0"


def age(store):
    """Make every object look long unused, as the early ones of a long batch are."""
    for file in store.files.list("objects"):
        path = store.folder.locate(file.name)
        os.utime(path, ns=(0, os.stat(path).st_mtime_ns))  # noqa: PTH116


def keep_kernels(store):
    """Only to save the time of compiling them again."""
    keys = [file.name.rpartition("/")[2] for file in store.files.list("objects")]
    pins.pin(store, "kernels", keys)


@contextmanager
def collecting_all_the_while(store):
    done = threading.Event()

    def collect():
        while not done.wait(0.01):
            upkeep.collect(store, max_bytes=0, min_age=0)

    (thread := threading.Thread(target=collect)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_an_ended_batch_can_be_fetched_and_tried_again_after_gc(rig, cli, tmp_path):
    store = open_store()
    keep_kernels(store)
    manifest = rig.manifest([0, {"path": 1, "limits": {"memory": "1MB"}}])
    cancelled = graphkiln.submit(rig.manifest([2], "cancelled"))
    cancelled.cancel()
    rig.start_worker()
    batch = graphkiln.submit(manifest)
    assert batch.wait()["counts"]["succeeded"] == 1
    age(store)
    until(lambda: cli(*EVERYTHING, "--json").json["recent_bytes"] == 0)
    assert batch.fetch(tmp_path / "out")["jobs"][0]["file"]
    assert cli("retry", cancelled.id, "--wait", "--json").json["state"] == "succeeded"
    pins.unpin(store, "kernels")
    until(lambda: cli(*EVERYTHING, "--keep-batches", "0", "--json").json["kept_bytes"] == 0)


def test_a_batch_that_is_tried_again_while_its_end_is_pinned_counts_as_running(rig, monkeypatch):
    batch, pin_ended = graphkiln.submit(rig.manifest([0])), retention.pin_ended

    def retry_and_pin(*arguments):
        with open_farm() as farm:
            farm.retry(batch.id)
        pin_ended(*arguments)

    monkeypatch.setattr(retention, "pin_ended", retry_and_pin)
    batch.cancel()
    spared = pins.Reader(open_store(), keep_ended=0).read()
    assert spared.results == {rig.ledger.jobs(batch.id)[0].identity}


def test_a_batch_that_ends_while_the_store_fails_is_pinned_as_ended_later(rig, tmp_path):
    batch, drafts = graphkiln.submit(rig.manifest([0])), tmp_path / "store/v1/drafts"
    drafts.rmdir()
    drafts.touch()
    assert batch.cancel() == 1
    drafts.unlink()
    assert pins.Reader(open_store(), keep_ended=0).read().objects
    rig.start_worker()
    until(lambda: not pins.Reader(open_store(), keep_ended=0).read().objects)


def test_a_pin_expires_with_the_records(rig, cli, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_KEEP", "2s")
    graphkiln.submit(rig.manifest([0])).cancel()
    until(lambda: cli("cache", "stats", "--json").json["pinned_bytes"] == 0)


@pytest.mark.parametrize("cached", [True, False])
def test_what_goes_between_capture_and_pin_is_captured_again(rig, tmp_path, monkeypatch, cached):
    store, manifest = open_store(), rig.manifest([0])
    keep_kernels(store)
    rig.start_worker()
    if cached:
        graphkiln.compile(rig.folder / "models/m0.onnx", tmp_path / "m0.kiln")
    pin, removed = retention.pin_running, []

    def collect_and_pin(*arguments):
        if not removed:
            age(store)  # As in a bucket, which keeps no times of use.
            removed.append(upkeep.collect(store, max_bytes=0, min_age=0).removed_objects)
        pin(*arguments)

    monkeypatch.setattr(retention, "pin_running", collect_and_pin)
    batch = graphkiln.submit(manifest)
    assert removed[0] and batch.wait()["state"] == "succeeded"
    assert batch.fetch(tmp_path / "out")["jobs"][0]["file"]


def test_batches_and_compiles_run_beside_a_collector_that_spares_nothing(rig, tmp_path):
    store = open_store()
    keep_kernels(store)
    rig.start_worker()
    manifest = rig.manifest([0, {"path": 1, "verify": False}])
    with collecting_all_the_while(store):
        graphkiln.compile(write_model(tmp_path / "local.onnx", 2), tmp_path / "local.kiln")
        for turn in range(3):
            batch = graphkiln.submit(manifest)
            jobs = batch.wait()["jobs"]
            assert [(job["cached"], job["attempts"]) for job in jobs] == [(turn > 0, 1)] * 2
            age(store)
            assert all(job["file"] for job in batch.fetch(tmp_path / "out")["jobs"])


def test_a_pin_waits_for_a_collector_that_has_read_the_pins_already(tmp_path):
    store = open_store(str(tmp_path))
    pinner = threading.Thread(target=pins.pin, args=(store, "late", [store.put(b"model")]))
    with pins.Reader(store).collecting() as spared:
        pinner.start()
        until(lambda: pins.Reader(store).read().objects)
        pinner.join(0.2)
        assert pinner.is_alive() and not spared.objects
    pinner.join()


def test_the_notes_of_killed_processes_hold_nobody_up_for_long(tmp_path):
    store, long_ago = open_store(str(tmp_path)), time.time() - 2 * 86400
    store.write_note("holds/old.json", {"started": long_ago})
    store.files.write("holds/torn.json", b"")
    store.write_note("marks/old.json", {})
    os.utime(store.folder.locate("marks/old.json"), (long_ago, long_ago))
    pins.pin(store, "nothing")
    store.put(b"unused")
    assert upkeep.collect(store, max_bytes=0, min_age=0).removed_objects == 1
    assert [*store.files.list("holds"), *store.files.list("marks")] == []


def test_verify_forgets_what_was_built_from_a_damaged_source(rig, cli, tmp_path):
    weights = np.ones(100_000, np.float32)
    text = "g (float[100000] x) => (float[100000] y) { y = Mul(x, w) }"
    onnx.save(parse(text, w=weights), source := tmp_path / "m.onnx")
    store = open_store()
    stored = store.path(store.put(source.read_bytes()))
    before = stored.stat()
    with stored.open("r+b") as file:  # As a disk does it: the file's size and time stay.
        file.seek(200_000)
        file.write(bytes(4096))
    os.utime(stored, ns=(before.st_atime_ns, before.st_mtime_ns))

    def is_right():
        with graphkiln.load(graphkiln.compile(source, tmp_path / "m.kiln")) as model:
            return (model.run({"x": weights})["y"] == 1).all()

    assert not is_right()
    assert cli("cache", "verify", "--json").json == {"damaged": [stored.name]}
    assert is_right()
