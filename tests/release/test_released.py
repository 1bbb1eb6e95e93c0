"""What each release wrote and promised must keep working. record.py makes the fixtures."""

import json
import os
import shutil

import numpy as np
import pytest

import graphkiln
from benchmarks.farm_rig import GRAPHKILN, until
from graphkiln.dashboard.app import create_app
from graphkiln.farm.client import open_farm
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.runtime import load, read_description
from graphkiln.runtime.cpu import missing_features
from graphkiln.store import open_store
from graphkiln.tasks.records.broker import FORMAT_KEY, PREFIX
from graphkiln.tasks.schedules.changes import Schedules
from tests.commands import command
from tests.release.fixtures import RELEASED, TARGET, VERSIONS, dump_redis, restore, write_manifest
from tests.release.surface import describe_surface

pytestmark = pytest.mark.parametrize("version", VERSIONS)


@pytest.fixture
def farm(version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with restore(version, tmp_path) as rig:
        yield rig


def ask(*arguments):
    return command(*arguments, "--json", status=None).json


def states(status):
    return [job["state"] for job in status["jobs"]]


def check_delivery(*source, numbers):
    """Fetch a batch or a channel, which must hold the models that multiply by these numbers."""
    shutil.rmtree("out", ignore_errors=True)
    jobs = [job for job in ask("fetch", *source, "-o", "out")["jobs"] if job["file"]]
    assert [job["model"] for job in jobs] == [f"times{number}" for number in numbers]
    x = np.array([[-1, 0, 1, 2]], np.float32)
    for job, number in zip(jobs, numbers, strict=True):
        if find_target(TARGET).runs_here:
            with load(f"out/{job['model']}", sha256=job["sha256"]) as model:
                assert model.run({"x": x})["y"].tolist() == [[0, 0, number, 2 * number]]


def test_its_model_still_runs(version):
    """It is Relu(Sin(x @ w)) for any number of rows, with the sine in ONNX Runtime."""
    path = RELEASED / f"{version}.kiln"
    description = read_description(path)
    assert description.compiler == version
    assert [function.sources for function in description.functions] == [("sine",)]
    if missing_features(description.cpu_features):
        pytest.skip(f"needs {description.target}")
    x = np.random.default_rng(0).standard_normal((500, 4), np.float32)
    with load(path, threads=2) as model:
        y = model.run({"x": x})["y"]
    np.testing.assert_allclose(y, np.sin(x @ np.arange(12).reshape(4, 3) / 8).clip(0), atol=1e-5)


def test_nothing_has_left_its_public_surface(version, farm):
    promised = (RELEASED / f"{version}.surface.txt").read_text().splitlines()
    present = describe_surface(farm, RELEASED / f"{version}.kiln")
    assert [line for line in promised if line not in present] == []


def test_its_batches_are_read_and_fetched(farm):
    found = {name: states(ask("status", batch)) for name, batch in farm.batches.items()}
    assert found["mixed"] == ["succeeded", "succeeded", "failed", "failed"]
    assert found["cancelled"] == ["cancelled"] * 2
    assert found["queued"] == found["halfway"] == ["queued"]
    log = command("logs", farm.batches["mixed"]).out
    assert all(words in log for words in ("| A library speaks.", "'absent'", "does not exist"))
    assert "time limit" in command("status", farm.batches["timed-out"], status=1).out
    check_delivery(farm.batches["mixed"], numbers=[1, 2])


def test_the_dashboard_shows_all_of_it(farm):
    paths = ["/batches", "/workers", "/schedules", "/schedules/nightly", "/schedules/weekly"]
    for batch in farm.ledger.batches(100):
        paths += [f"/batches/{batch.id}", f"/batches/{batch.id}/jobs/{batch.total - 1}"]
    with open_farm() as opened:
        get = create_app(opened, None).test_client().get
        assert {get(prefix + path).status_code for path in paths for prefix in ("", "/api")} == {
            200
        }
        assert "A library speaks." in get(f"/batches/{farm.batches['mixed']}/jobs/1").text
        assert 'graphkiln_jobs{state="queued"} 3.0' in get("/metrics").text


def test_its_store_is_sound_and_collection_spares_its_channel(version, farm):
    assert ask("cache", "verify") == {"damaged": []}
    before = ask("cache", "stats")
    for path in (farm.folder / "store/v1/objects").rglob("*"):
        os.utime(path, (0, 0))  # An open batch spares whatever was used since it began.
    everything = "--max-size=0", "--min-age=0", "--keep-batches=0"
    removed = ask("cache", "gc", *everything)["removed_objects"]
    assert 0 < removed < before["objects"]
    runs = ask("schedule", "history", "nightly")["runs"]
    second = ["passed"] if version == "0.1.0" else ["promoted", "held"]  # It drops a model.
    assert [run["outcome"] for run in runs] == ["failed", *second, "passed", "missed"]
    check_delivery("--channel", "nightly", numbers=[6])
    command("schedule", "rollback", "nightly")
    check_delivery("--channel", "nightly", numbers=[1])


def test_its_schedules_move_to_the_store_whole_and_without_their_secrets(version, farm):
    if version != "0.1.0":
        pytest.skip("its schedules are in the store already")
    redis, key = farm.ledger.redis, f"{PREFIX}schedule:nightly"
    url = "https://hooks.test/marker?token=marker"
    redis.set(key, json.dumps(json.loads(redis.get(key)) | {"webhook": url}))
    failure = json.loads(redis.lindex(f"{PREFIX}history:nightly", 0))
    failure["note"] = "https://me:marker@models.test/*.onnx cannot be listed."
    redis.lset(f"{PREFIX}history:nightly", 0, json.dumps(failure))

    def everything():
        return ask("schedule", "list"), ask("schedule", "history", "nightly")

    before = everything()
    assert [(one["name"], one["paused"], one["failing"]) for one in before[0]["schedules"]] == [
        ("nightly", False, True),
        ("weekly", True, False),
    ]
    files = [path for path in (farm.folder / "store").rglob("*") if path.is_file()]
    assert not any(b"marker" in path.read_bytes() for path in files)
    assert "marker" not in dump_redis(redis)
    redis.flushall()
    assert everything() == before
    schedules = Schedules(farm.ledger, open_store())
    assert schedules.webhook_url(schedules.get("nightly")) == url
    command("schedule", "rollback", "nightly")
    del os.environ["GRAPHKILN_BROKER"]
    check_delivery("--channel", "nightly", numbers=[1])


def test_its_schedules_outlive_redis(farm):
    before = ask("schedule", "list"), ask("schedule", "history", "nightly")
    farm.ledger.redis.flushall()
    assert (ask("schedule", "list"), ask("schedule", "history", "nightly")) == before


def test_its_channel_is_fetched_before_anything_else_has_run(farm):
    check_delivery("--channel", "nightly", numbers=[6])


def test_its_unfinished_work_is_finished_and_its_schedules_go_on(farm):
    write_manifest(farm.folder, "nightly", 12)
    farm.start_worker(wait=False)
    farm.start(*GRAPHKILN, "scheduler")
    unfinished = {"queued": [8], "halfway": [7], "cancelled": [4, 5], "timed-out": [10]}
    for name, numbers in unfinished.items():
        command("retry", farm.batches[name])
        assert ask("wait", farm.batches[name], "--timeout", 120)["state"] == "succeeded"
        check_delivery(farm.batches[name], numbers=numbers)

    def outcomes():
        return [one["last"]["outcome"] for one in ask("schedule", "list")["schedules"]]

    until(lambda: outcomes() == ["held", "passed"], pause=0.3)
    assert ask("schedule", "history", "nightly")["runs"][0]["note"] == "The model times6 is gone."
    command("schedule", "promote", "nightly")
    check_delivery("--channel", "nightly", numbers=[12])
    check_delivery("--channel", "weekly", numbers=[9])


def test_its_batch_without_redis_is_read_and_tried_again(farm):
    os.environ |= {"GRAPHKILN_BROKER": "", "PATH": str(farm.folder)}
    check_delivery("latest", numbers=[11])
    failed = ask("retry", "latest")["jobs"][1]
    assert (failed["attempts"], failed["error"]["stage"]) == (2, "check")
    assert command("logs", "latest", "times3").out.count("erred") == 2


@pytest.mark.filterwarnings("ignore:No redis-server")
def test_records_of_a_later_format_are_refused_and_left_alone(farm):
    farm.ledger.redis.set(FORMAT_KEY, 2)
    for arguments in (["status"], ["cancel", farm.batches["queued"]], ["schedule", "list"]):
        assert "needs a newer GraphKiln" in command(*arguments, status=3).err
    assert farm.ledger.summary(farm.batches["queued"]).state == "queued"

    (summary,) = farm.folder.rglob("summary.json")
    summary.write_text(json.dumps({"version": 2}))
    os.environ |= {"GRAPHKILN_BROKER": "", "PATH": str(farm.folder)}
    with pytest.raises(graphkiln.GraphKilnError, match="needs a newer GraphKiln"):
        graphkiln.submit(write_manifest(farm.folder, "new", 1))
