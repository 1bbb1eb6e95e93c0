"""What a job is given at submission is what it builds."""

import hashlib
import json
import os
from dataclasses import replace

import numpy as np
import onnx
import psutil
import pytest

from benchmarks.farm_rig import printing_options
from graphkiln.pipeline import stages
from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.pipeline.readers import disk
from graphkiln.runtime import read_description
from graphkiln.store import Store, open_store
from graphkiln.store.objects import object_name
from graphkiln.tasks.execution import Suspension, request_of, run_work
from graphkiln.tasks.manifest.expansion import expand_manifest
from graphkiln.tasks.records.jobs import Failure, Work
from graphkiln.tasks.submission import prepare_jobs
from tests.source_harness import version, write_version
from tests.support import normal, parse


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(disk, "_BETWEEN_FILES_SECONDS", 0)
    text = "g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }"
    onnx.save(parse(text, w=normal(64, 64, seed=len(str(tmp_path)))), "dense.onnx")


def submit(path="dense.onnx", **settings):
    with open("batch.json", "w") as file:  # noqa: PTH123
        json.dump({"models": {"path": str(path), **settings}}, file)
    (job,) = prepare_jobs(expand_manifest("batch.json"), open_store())
    assert job.error is None
    return job.spec


def run(spec):
    """Return the job's model, or its failure."""
    output = spec.source
    for stage in stages.route(request_of(spec)):
        work = Work(stage, spec, output, cpu_kind())
        while isinstance(result := run_work(work, open_store()), Suspension):
            for one in result.trials:
                ended = run_work(replace(work, trial=(one.key, one.trial)), open_store())
                if isinstance(ended, Failure):
                    return ended
        if isinstance(result, Failure):
            return result
        output = result.changes.get("output", output)
        if result.last:
            break
    return open_store().path(output)


def calibrated(path):
    calibration = {"x": {"path": str(path), "shape": [1, 64]}}
    return {"precision": "int8", "verify": False, "options": {"calibration": calibration}}


def write_samples(path, largest):
    path.parent.mkdir(exist_ok=True)
    np.linspace(0, largest, 64, dtype=np.float32).tofile(path)


def measured_range(model):
    return json.loads(read_description(model).options)["activation_ranges"]["y"][:2]


def test_the_digest_covers_every_file_and_no_name(tmp_path):
    lone = submit()
    assert lone.source_sha256 == hashlib.sha256((tmp_path / "dense.onnx").read_bytes()).hexdigest()
    path = write_version(tmp_path / "a", 1)
    first = submit(path)
    assert submit(write_version(tmp_path / "b", 1)).source_sha256 == first.source_sha256
    assert read_description(run(first)).source_sha256 == first.source_sha256
    path.with_name("w 1.bin").write_bytes(version(2)["w 1.bin"])
    specs = [lone, first, submit(path)]
    for number in (1, 2):
        np.savez("data.npz", x=normal(1, 64, seed=number))
        write_samples(tmp_path / "x.bin", number)
        specs += [submit(data="data.npz"), submit(**calibrated("x.bin"))]
    assert len({spec.source_sha256 for spec in specs}) == len(specs)


def test_a_model_and_its_data_are_of_one_moment(tmp_path, monkeypatch):
    path, put_file = write_version(tmp_path, 1), Store.put_file
    np.savez("data.npz", x=np.ones(4, np.float32))

    def retrain_after_the_model_is_read(store, file):
        key = put_file(store, file)
        if file.suffix == ".bin":
            monkeypatch.setattr(Store, "put_file", put_file)
            write_version(tmp_path, 2)
            np.savez("data.npz", x=np.zeros(4, np.float32))
        return key

    monkeypatch.setattr(Store, "put_file", retrain_after_the_model_is_read)
    assert submit(path, data="data.npz") == submit(path, data="data.npz")


def test_broken_files_are_not_kept_open(tmp_path):
    for number in range(10):
        (tmp_path / f"bad{number}.onnx").write_bytes(
            [b"<html>", b"\x08\x08:\xff"][number % 2] * 10**5
        )
    (tmp_path / "batch.yaml").write_text("models: bad*.onnx")
    counts = []
    expansion, process = expand_manifest("batch.yaml"), psutil.Process()
    jobs = prepare_jobs(expansion, open_store(), lambda *_: counts.append(process.num_fds()))
    assert all(job.error for job in jobs)
    assert counts[-1] <= counts[0]


@pytest.mark.parametrize("named", ["set/a.bin", "set"])
def test_a_calibration_set_edited_while_its_job_waits_changes_nothing(tmp_path, named):
    write_samples(tmp_path / "set/a.bin", 2)
    spec = submit(**calibrated(named))
    write_samples(tmp_path / "set/a.bin", 16)
    write_samples(tmp_path / "set/b.bin", 32)
    assert measured_range(run(spec)) == [0, 2]


def test_a_job_queued_with_only_its_calibration_files_digest_checks_the_file(tmp_path):
    write_samples(path := tmp_path / "x.bin", 8)
    spec = submit(**calibrated(path))
    open_store().files.delete(object_name(spec.needs[-1]))
    spec = replace(spec, needs=spec.needs[:-1], source_sha256="")
    write_samples(path, 16)
    assert "x.bin has changed" in run(spec).message
    write_samples(path, 8)
    assert measured_range(run(spec)) == [0, 8]


def test_a_library_edited_while_its_job_waits_is_refused(tmp_path):
    spec = submit(options=printing_options(tmp_path))
    with (tmp_path / "print.so").open("ab") as library:
        library.write(b"\0")
    assert "print.so has changed" in run(spec).message


@pytest.mark.parametrize("verify", [True, False])
def test_a_job_succeeds_only_with_its_model_on_the_disk(monkeypatch, verify):
    spec, synced, fsync = submit(verify=verify), set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino) or fsync(file))
    model = run(spec)
    assert {path.stat().st_ino for path in (model, *model.parents[:4])} <= synced


def test_what_is_made_from_a_private_source_is_private_until_the_source_is_not(tmp_path):
    def objects():
        return set(open_store().folder.root.glob("objects/*/*"))

    source, weights = tmp_path / "dense.onnx", normal(64, 64, seed=10**6)
    onnx.save(parse("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=weights), source)
    source.chmod(0o600)
    before = objects()
    private = submit()
    model, telling = run(private), weights[0, :4].tobytes()
    copies = [path for path in objects() - before if telling in path.read_bytes()]
    assert model in copies and len(copies) > 1
    assert {path.stat().st_mode & 0o777 for path in copies} == {0o600} == {private.mode}
    source.chmod(0o644)
    assert submit() == replace(private, mode=0o666)
    assert model.stat().st_mode & 0o777 == model.parent.stat().st_mode & 0o666
