"""Batches from submission to delivery, on one farm of two workers."""

import hashlib
import json
import shutil
import subprocess
import sys
from urllib.request import urlopen
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest

import graphkiln
from benchmarks.farm_rig import (
    blocking_options,
    crashing_options,
    free_port,
    open_rig,
    until,
    warm_store,
    write_model,
)
from graphkiln.store import open_store
from graphkiln.tasks.records import roster


@pytest.fixture(scope="module")
def staffed(tmp_path_factory, warm):
    folder = tmp_path_factory.mktemp("farm")
    warm_store(folder / "store", like=warm)
    with open_rig(folder) as rig:
        for worker in [rig.start_worker(wait=False) for _ in range(2)]:
            rig.await_worker(worker)
        yield rig


@pytest.fixture
def farm(staffed):
    with staffed.environment():
        yield staffed


def states(status):
    return [job["state"] for job in status["jobs"]]


def await_block(farm, batch):
    """Wait until the batch's first job is held by its gate."""
    until(lambda: (job := farm.ledger.jobs(batch)[0]).state == "running" and job.stage == 5)


def test_a_batch_is_built_delivered_and_then_answered_from_the_cache(farm, cli, tmp_path):
    (tmp_path / "empty.onnx").touch()
    profiles = {"one": {"dims": {"batch": 1}}, "any": {}}
    manifest = farm.manifest(
        [
            {"path": 1, "name": "../<réseau>", "profiles": profiles},
            {"path": 2, "verify": False, "options": {"external_weights": "own"}},
            {"path": 3, "shapes": {"nothing": [1]}},
            str(tmp_path / "empty.onnx"),
        ]
    )
    out = tmp_path / "out"
    reply = cli("submit", manifest, "-o", out, "--junit", tmp_path / "junit.xml", "--json")
    jobs = reply.json["jobs"]
    assert reply.status == 1
    assert states(reply.json) == ["succeeded"] * 3 + ["failed"] * 2
    assert [job["verified"] for job in jobs] == [True, True, False, False, False]
    assert [job["error"]["stage"] for job in jobs[3:]] == ["check", "source"]
    assert json.loads((out / "report.json").read_text()) == reply.json
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")) == 2
    assert {path.name for path in out.iterdir()} == {"%2E.%2F%3Créseau%3E", "m2", "report.json"}
    for job in jobs[:3]:
        assert hashlib.sha256((out / job["file"]).read_bytes()).hexdigest() == job["sha256"]
        reference = onnxruntime.InferenceSession(job["source"])
        feed = {"x": np.ones((1, reference.get_inputs()[0].shape[1]), np.float32)}
        result = graphkiln.load(out / job["file"]).run(feed)
        np.testing.assert_allclose(result["y"], reference.run(None, feed)[0], atol=1e-5)
    again = graphkiln.submit(manifest).wait()
    assert [job["cached"] for job in again["jobs"]] == [True] * 3 + [False] * 2
    assert "1 failed at source" in cli("status", "latest").out
    assert again["batch"] in cli("batches").out


def test_plan_and_diff_name_the_input_that_changed(farm, cli):
    before = graphkiln.submit(farm.manifest([10, 11, 12], "plan")).wait()
    manifest = farm.manifest([10, 11, {"path": 12, "options": {"max_streams": 1}}, 13], "plan")
    write_model(farm.folder / "models/m11.onnx", 14)
    plan = cli("plan", manifest, "--json").json
    assert [(job["action"], job["from_stage"], job["why"]) for job in plan["jobs"]] == [
        ("cached", None, None),
        ("build", "preprocess", "the model changed"),
        ("build", "preprocess", "option max_streams changed"),
        ("build", "preprocess", "new"),
    ]
    after = graphkiln.submit(manifest).wait()
    ran = [event.stage for event in farm.events(after["batch"])[2] if event.what == "ran"]
    assert "preprocess" not in ran and "build" in ran
    rows = cli("diff", before["batch"], after["batch"], "--json").json["jobs"]
    assert [(row["change"], row["inputs"]) for row in rows] == [
        ("unchanged", []),
        ("changed", ["the model"]),
        ("changed", ["option max_streams"]),
        ("added", []),
    ]


def test_a_large_batch_is_summed_up_without_listing_its_jobs(farm, cli):
    copies = [{"path": 15, "name": f"copy{n}", "verify": False} for n in range(41)]
    batch = graphkiln.submit(farm.manifest([*copies, "absent\x1bc.onnx"]))
    batch.wait()
    shown = cli("status", batch.id).out
    assert "copy" not in shown and "absent\\x1bc/default" in shown and "\x1b" not in shown
    assert "unverified: Verification was switched off" in shown
    assert "failed: 1 built, 40 cached, 1 failed" in shown
    assert "copy40" in cli("status", batch.id, "--all").out


def test_identical_jobs_in_flight_are_built_once(farm):
    manifest = farm.manifest([{"path": 20, "name": f"copy{n}"} for n in range(4)])
    batches = [graphkiln.submit(manifest) for _ in range(2)]
    jobs = [job for batch in batches for job in batch.wait()["jobs"]]
    assert sorted(job["cached"] for job in jobs) == [False] + [True] * 7


def test_crashes_and_limits_are_reported_as_such_and_harm_no_other_job(farm, cli, tmp_path):
    crash, block = crashing_options(tmp_path), blocking_options(tmp_path / "gate")
    models = [
        *({"path": seed, "options": crash} for seed in (30, 31)),
        {"path": 32, "options": block, "limits": {"time": "1s"}},
        {"path": 33, "limits": {"memory": "1MB"}},
        34,
    ]
    status = graphkiln.submit(farm.manifest(models)).wait()
    causes = [(group["kind"], group["count"]) for group in status["failures"]]
    assert causes == [("crash", 2), ("time", 1), ("memory", 1)]
    assert (status["jobs"][0]["attempts"], status["jobs"][4]["state"]) == (3, "succeeded")
    assert cli("logs", status["batch"], "m30").out.count("Fatal Python error") == 3


def test_cancel_stops_a_running_stage_and_retry_takes_it_up_again(farm, cli, tmp_path):
    options = blocking_options(tmp_path / "gate")
    batch = graphkiln.submit(farm.manifest([{"path": n, "options": options} for n in (40, 41, 42)]))
    await_block(farm, batch.id)
    assert cli("wait", batch.id, "--timeout", "0").status == 1
    assert batch.cancel() == 3
    assert states(graphkiln.submit(farm.manifest([43])).wait(timeout=60)) == ["succeeded"]
    (tmp_path / "gate").unlink()
    assert states(cli("retry", batch.id, "--wait", "--json").json) == ["succeeded"] * 3


def test_a_running_batch_keeps_its_sources_through_edits_and_collection(farm, cli, tmp_path, warm):
    options = blocking_options(tmp_path / "gate")
    batch = graphkiln.submit(farm.manifest([{"path": n, "options": options} for n in (50, 51, 52)]))
    (farm.folder / "models/m52.onnx").write_text("edited")
    await_block(farm, batch.id)
    assert cli("cache", "gc", "--max-size", "0", "--min-age", "0", "--json").json["removed_objects"]
    shutil.copytree(warm, farm.folder / "store", dirs_exist_ok=True)  # The kernels, to save time.
    (tmp_path / "gate").unlink()
    assert states(batch.wait()) == ["succeeded"] * 3


def test_a_damaged_model_is_never_delivered_and_is_built_again(farm, cli, tmp_path):
    manifest = farm.manifest([60, 61])
    first = graphkiln.submit(manifest).wait()
    key = first["jobs"][1]["sha256"]
    open_store().path(key).write_bytes(b"damaged")
    reply = cli("fetch", first["batch"], "-o", tmp_path / "out")
    assert (reply.status, list((tmp_path / "out").iterdir())) == (1, [])
    assert "damaged 1 of the models" in reply.err
    second = cli("submit", manifest, "-o", tmp_path / "out", "--json").json
    assert [job["cached"] for job in second["jobs"]] == [True, False]
    assert second["jobs"][1]["sha256"] == key


def test_flower_sees_the_workers(farm):
    port = free_port()
    flower = farm.start(
        *(sys.executable, "-m", "celery", "-A", "graphkiln.workers.flower", "flower"),
        *("--address=127.0.0.1", f"--port={port}"),
        FLOWER_UNAUTHENTICATED_API="true",
    )

    def ask(path):
        try:
            return json.load(urlopen(f"http://127.0.0.1:{port}/api/{path}"))
        except OSError:
            return {}

    names = {worker.name for worker in roster.list_workers(farm.ledger)}
    until(lambda: ask("workers?refresh=1").keys() == names, pause=0.3)
    seeds = iter(range(70, 100))

    def builds_seen():
        graphkiln.submit(farm.manifest([next(seeds)])).wait()
        return "graphkiln.build" in {task["name"] for task in ask("tasks").values()}

    until(builds_seen, pause=1)
    flower.terminate()


def test_status_loads_neither_the_compiler_nor_celery(farm):
    graphkiln.submit(farm.manifest([1])).wait()
    command = [sys.executable, "-X", "importtime", "-m", "graphkiln", "status", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "redis" in imported and not imported & {"onnx", "numpy", "celery"}
