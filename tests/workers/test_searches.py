"""Searches and measurements, on real workers."""

import signal
from collections import Counter
from dataclasses import replace

import pytest

import graphkiln
from benchmarks.channel_sync import write_scaler
from benchmarks.farm_rig import signal_family, until
from graphkiln.dashboard.app import create_app
from graphkiln.farm.client import open_farm
from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.pipeline.engines.cpu.targets import TARGETS, find_target
from graphkiln.pipeline.search import stage
from graphkiln.tasks.manifest.expansion import expand_manifest
from graphkiln.tasks.manifest.schema import Gates
from graphkiln.tasks.records.broker import PREFIX
from graphkiln.tasks.records.files import BatchRecord
from graphkiln.tasks.records.jobs import Summary
from graphkiln.tasks.schedules.baselines import baseline_for
from graphkiln.tasks.submission import prepare_jobs
from graphkiln.workers.serverless import _Loop
from tests import trial_functions
from tests.trial_functions import customised, runs, searching
from tests.workers.test_serverless import LIMITS

SEARCHED = {"precision": "fp16", "tolerance": 0.1, "verify": False}
BASE = (find_target("host").base or find_target("host")).name
EXTENDED = [name for name, target in TARGETS.items() if target.base is TARGETS[BASE]][-1]


def numbers(*values, **more):
    return [{"number": value, **more} for value in values]


def counted(rig):
    return Counter(run["number"] for run in runs(rig.folder / "runs"))


def test_a_search_whose_only_slot_is_killed_halfway_repeats_no_finished_trial(rig, cli):
    gate = rig.folder / "gate"
    rounds = numbers(1, 2), [*numbers(3), *numbers(4, waits_for=str(gate))], numbers(5, timed=True)
    variables = searching(rig.folder, *rounds)
    worker = rig.start_worker(**variables)
    batch = graphkiln.submit(rig.manifest([0], defaults=SEARCHED))
    until(lambda: counted(rig)[4])
    assert batch.status()["jobs"][0]["trials"] == {"done": 3, "asked": 4}
    assert "3/4" in cli("status", batch.id).out
    with open_farm() as farm:
        client = create_app(farm, None).test_client()
        assert "3 of 4" in client.get(f"/batches/{batch.id}/jobs/0").text
        assert "m0/default-fp16-host" in client.get("/workers").text
    signal_family(worker.pid, signal.SIGKILL)
    gate.touch()
    redis = rig.ledger.redis
    redis.zadd(f"{PREFIX}leases", dict.fromkeys(redis.zrange(f"{PREFIX}leases", 0, -1), 0))
    rig.start_worker("-c", "2", **variables)
    assert batch.wait()["state"] == "succeeded"
    assert graphkiln.submit(rig.manifest([1], defaults=SEARCHED)).wait()["state"] == "succeeded"
    assert counted(rig) == {1: 1, 2: 1, 3: 1, 4: 2, 5: 1}


def test_a_schedule_measures_a_model_once(rig, cli):
    worker = rig.start_worker()
    manifest = rig.manifest([0, {"path": 1, "measure": False}])
    cli("schedule", "add", "nightly", manifest, "--cron", "@daily")
    cli("schedule", "run", "nightly", "--wait")
    ours, exempt = cli("status", "latest", "--json").json["jobs"]
    speed = ours["speed"]
    assert speed["speedup"] == pytest.approx(speed["source_ms"] / speed["ms"], rel=0.01)
    assert (speed["cpu"], speed["threads"], exempt["speed"]) == (cpu_kind(), 1, None)
    assert f"{speed['speedup']:.2f}x" in cli("status", "latest").out
    cli("schedule", "run", "nightly", "--wait")
    again = cli("status", "latest", "--json").json["jobs"][0]
    assert (again["speed"], again["worker"]) == (speed, None)
    with open_farm() as farm:
        others = [replace(rig.entry(worker), cpu="another")]
        anew = prepare_jobs(expand_manifest(manifest, measure=True), farm.store, workers=others)[0]
        assert (anew.state, anew.stage_name, anew.cpu) == ("queued", "measure", None)
        client = create_app(farm, None).test_client()
        metrics, page = client.get("/metrics").text, client.get("/batches/latest/jobs/0").text
    assert f'schedule="nightly",variant="default-fp32-host"}} {speed["speedup"]}' in metrics
    assert "graphkiln_trial_seconds_count 1.0" in metrics
    assert 'graphkiln_backlog{target="aarch64"} 0.0' in metrics
    assert f"{speed['speedup']:.2f}x" in page


def test_a_run_that_no_worker_can_time_says_so_and_is_held_if_the_last_was_timed(rig, cli):
    def run(seed, **gates):
        path = write_scaler(rig.folder / "m.onnx", seed, 4)
        manifest = rig.manifest([str(path)], defaults={"verify": False}, gates=gates)
        cli("schedule", "add", "nightly", manifest, "--cron", "@daily", "--replace")
        return cli("schedule", "run", "nightly", "--wait", "--json").json

    code = "import graphkiln.workers.slot as slot; slot.runnable_targets = list"
    able = rig.start_worker()
    assert run(0)["uncompared"] is None
    able.terminate()
    able.wait()
    rig.ledger.redis.delete(*rig.ledger.redis.keys(f"{PREFIX}served:*"))  # As in a minute.
    code += "; import graphkiln.workers.supervisor as s; s.cpu_kind = lambda: 'another'"
    rig.start_worker(**customised(rig.folder, code))
    unchanged = run(0)
    assert (unchanged["outcome"], bool(unchanged["speeds"])) == ("passed", False)
    assert "is no longer timed, so it may be slower: no CPU" in run(1)["held_by"]["max_slowdown"]
    cli("schedule", "promote", "nightly")
    passed = run(2)
    assert "was not compared with the channel's: no CPU at hand runs" in passed["uncompared"]
    assert (passed["outcome"], passed["uncompared"] in passed["note"]) == ("passed", True)


def run_without_redis(rig, monkeypatch, *rounds, baseline=None, **settings):
    monkeypatch.setattr(stage, "search", trial_functions.search)
    monkeypatch.setenv("ROUNDS", searching(rig.folder, *rounds)["ROUNDS"])
    with open_farm() as farm:
        manifest = rig.manifest([0, 1], defaults=SEARCHED | settings)
        jobs = prepare_jobs(expand_manifest(manifest), farm.store)
    for job in jobs if baseline else ():
        job.spec, job.stages = replace(job.spec, baseline=baseline), [*job.stages, "compare"]
    record = BatchRecord(Summary("batch", "", "", 0), jobs, [[] for _ in jobs])
    loop = _Loop(record, 2, LIMITS)
    try:
        while loop.turn():
            pass
    finally:
        loop.close()
    return jobs


def test_without_redis_two_searches_share_their_trials(rig, monkeypatch):
    jobs = run_without_redis(rig, monkeypatch, numbers(1, 2, 3), numbers(4, 5, timed=True))
    assert [job.state for job in jobs] == ["succeeded"] * 2
    assert counted(rig) == dict.fromkeys(range(1, 6), 1)


def test_without_redis_a_model_is_measured_on_the_base_that_it_was_built_for(rig, monkeypatch):
    monkeypatch.setattr("graphkiln.workers.serverless.runnable_targets", lambda: [BASE])
    for job in run_without_redis(rig, monkeypatch, measure=True, precision="fp32", target=EXTENDED):
        assert (job.built_for, job.speed["cpu"]) == (BASE, cpu_kind())


def test_without_redis_a_model_is_compared_with_its_baseline(rig, monkeypatch):
    old = run_without_redis(rig, monkeypatch)[0]
    baseline = baseline_for(replace(old.spec, measure=True), old, "", Gates(), "now")
    same, other = run_without_redis(rig, monkeypatch, baseline=baseline, tolerance=0.2)
    assert same.comparison["ms"] > 0 and "x" in other.comparison["untimed"]


def test_a_job_that_no_cpu_can_time_succeeds_and_says_so(rig, monkeypatch):
    monkeypatch.setattr("graphkiln.workers.serverless.runnable_targets", list)
    for job in run_without_redis(rig, monkeypatch, measure=True):
        assert (job.state, job.speed) == ("succeeded", None)
        assert job.unmeasured.startswith("no CPU at hand runs")


@pytest.mark.parametrize(
    ("given", "settings", "words"),
    [
        ({"fault": "crash"}, {}, "Quarantined after 3 crashes. A trial crashed: Killed."),
        ({"waits_for": "/never"}, {"limits": {"time": 0.5}}, "A trial went over its time limit"),
        ({"target": "macos-arm64"}, {"target": "macos-arm64"}, "no worker's CPU runs macos"),
    ],
)
def test_a_trial_that_cannot_end_fails_its_jobs(rig, monkeypatch, given, settings, words):
    for job in run_without_redis(rig, monkeypatch, numbers(1, 2, 3, **given), **settings):
        assert (job.error.stage, words in job.error.message) == ("search", True)


@pytest.mark.parametrize(
    ("fault", "words"), [(MemoryError, "ran out of memory"), (SystemExit, "A trial crashed")]
)
def test_a_timing_that_is_cut_short_fails_no_job_and_is_not_kept(rig, monkeypatch, fault, words):
    def cut_short(*arguments, **keywords):
        raise fault

    old = run_without_redis(rig, monkeypatch)[0]
    baseline = baseline_for(replace(old.spec, measure=True), old, "", Gates(), "now")
    with monkeypatch.context() as patch:
        patch.setattr("graphkiln.pipeline.measure.stage.time_model", cut_short)
        patch.setattr("graphkiln.pipeline.measure.comparison.time_pair", cut_short)
        jobs = run_without_redis(rig, patch, baseline=baseline, measure=True, tolerance=0.2)
    for job in jobs:
        assert (job.state, job.speed) == ("succeeded", None)
        assert words in job.unmeasured and words in job.comparison["untimed"]
    assert run_without_redis(rig, monkeypatch, measure=True, tolerance=0.2)[0].speed
