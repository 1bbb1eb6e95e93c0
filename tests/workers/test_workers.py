"""Workers that come, go, die and differ."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import graphkiln
from benchmarks.farm_faults import fault_run
from benchmarks.farm_rig import blocking_options, family, signal_family, until, warm_store
from graphkiln.dashboard.app import create_app
from graphkiln.farm.client import open_farm
from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.tasks.records.broker import PREFIX

OLD_CPU = """
from graphkiln.runtime import cpu
cpu.cpu_features = (cpu.cpu_features() - {"avx2"}).copy
"""


def the_job(rig, batch):
    return rig.ledger.jobs(batch.id)[0]


def submit_blocked(rig, count=1):
    options = blocking_options(rig.folder / "gate")
    batch = graphkiln.submit(rig.manifest([{"path": n, "options": options} for n in range(count)]))
    until(lambda: (the_job(rig, batch).state, the_job(rig, batch).stage) == ("running", 5))
    return batch


def test_a_short_fault_run_loses_nothing(tmp_path, warm):
    warm_store(tmp_path / "store", like=warm)
    done, wrong = fault_run(tmp_path, jobs=60, faults=10, seed=1)
    assert wrong == []
    assert done.total() >= 7


def test_a_long_stage_runs_once_through_a_slow_restart_of_redis_and_a_drain(rig):
    worker = rig.start_worker()
    batch = submit_blocked(rig, count=2)
    redis = rig.ledger.redis
    redis.bgrewriteaof()
    until(lambda: not redis.info()["aof_rewrite_in_progress"])
    microseconds_a_key = 12_000_000 // redis.dbsize()  # The load outlasts the lease.
    redis.config_set("appendonly", "no")  # Or every command since would take as long as a key.
    rig.redis.kill()
    rig.redis.start("--key-load-delay", str(microseconds_a_key))
    assert redis.info()["uptime_in_seconds"] >= 10
    until(lambda: rig.entry(worker) and not redis.exists(f"{PREFIX}grace"))
    processes = family(worker.pid)
    worker.terminate()
    until(lambda: rig.entry(worker).draining)
    (rig.folder / "gate").unlink()
    assert worker.wait(60) == 0
    first, second = rig.ledger.jobs(batch.id)
    assert (first.state, first.attempts, second.state) == ("succeeded", 1, "queued")
    assert rig.entry(worker) is None
    until(lambda: not any(p.is_running() and p.status() != "zombie" for p in processes), 10)


def test_the_job_of_the_only_worker_is_seen_to_wait_once_its_lease_is_out(rig, cli):
    worker = rig.start_worker()
    batch = submit_blocked(rig)
    signal_family(worker.pid, signal.SIGKILL)
    until(lambda: "No worker is running" in str(batch.status()["jobs"][0]["waiting"]), pause=0.3)
    assert batch.status()["counts"]["running"] == 0
    assert "No worker is running" in cli("status", batch.id).out
    with open_farm() as farm:
        assert "No worker is running" in farm.overview(batch.id)["waiting"][0]
        metrics = create_app(farm, None).test_client().get("/metrics").text
    assert 'graphkiln_jobs{state="running"} 0.0' in metrics
    assert 'graphkiln_queue_depth{stage="verify"} 1.0' in metrics


def test_a_name_stays_text_in_the_log(rig):
    rig.start_worker()
    hostile = "a\x1b[2J\n2026-01-01 INFO forged\r\u2028"
    models = [
        {"path": 0, "name": hostile},
        {"path": 1, "name": f"b{hostile}", "dims": {hostile: 1}},
    ]
    assert graphkiln.submit(rig.manifest(models)).wait()["counts"]["failed"] == 1
    lines = [line for line in rig.log().splitlines() if "forged" in line]
    assert len(lines) == 2
    assert all(line.isprintable() and "a\\x1b[2J\\n2026" in line for line in lines)


def test_a_worker_told_to_quit_hands_its_job_back_at_once(rig):
    worker = rig.start_worker()
    batch = submit_blocked(rig)
    worker.send_signal(signal.SIGQUIT)
    assert worker.wait(60) == 0
    assert (the_job(rig, batch).state, the_job(rig, batch).attempts) == ("queued", 1)


def test_a_job_that_no_worker_can_take_says_why(rig, cli, tmp_path):
    batch = graphkiln.submit(rig.manifest([0]))

    def waiting():
        return batch.status()["jobs"][0]["waiting"] or ""

    assert "No worker is running" in waiting()
    other = tmp_path / "other/graphkiln"
    shutil.copytree(Path(graphkiln.__file__).parent, other)
    with (other / "pipeline/stages.py").open("a") as file:
        file.write("# Another version.\n")
    rig.start_worker(PYTHONPATH=str(other.parent), PYTHONSAFEPATH="1")
    assert "It needs compiler" in waiting()
    rig.start_worker("-c", "1", "--stages", "check,preprocess,placement,fusion")
    until(lambda: "No worker takes the build stage" in waiting())
    assert len({worker["compiler"] for worker in cli("workers", "--json").json["workers"]}) == 2
    builder = rig.start_worker("-c", "1", "--stages", "build,verify")
    (job,) = batch.wait()["jobs"]
    assert (job["verified"], job["worker"]) == (True, rig.entry(builder).name)


def test_only_a_job_that_needs_it_is_searched_and_by_a_worker_that_preprocesses(rig, cli):
    rig.start_worker("-c", "1", "--stages", "check,preprocess,placement,fusion,build,verify")
    manifest = rig.manifest([0, {"path": 1, "precisions": ["fp16"], "tolerance": 1e-4}])
    planned = cli("plan", manifest, "--json").json["jobs"]
    assert [job["from_stage"] for job in planned] == ["preprocess", "search"]
    status = graphkiln.submit(manifest).wait()
    assert [job["verified"] for job in status["jobs"]] == [True, True]
    assert status["jobs"][0]["plan"] is None
    assert set(status["jobs"][1]["plan"].values()) == {"fp32"}
    plain, searched = ([event.stage for event in events] for events in rig.events(status["batch"]))
    assert [*dict.fromkeys(searched)] == ["check", "search", *plain[1:]]


@pytest.mark.skipif(not TARGETS["x86-64-v3"].runs_here, reason="needs AVX2")
def test_a_verification_waits_for_the_worker_whose_cpu_runs_the_model(rig, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OLD_CPU)
    places = os.pathsep.join([str(tmp_path), *sys.path])
    rig.start_worker(wait=False, PYTHONPATH=places)
    restarting = rig.start_worker("-c1", "--stages", "verify")
    restarting.terminate()
    restarting.wait()
    batch = graphkiln.submit(rig.manifest([{"path": 0, "target": "x86-64-v3"}]))
    until(lambda: "whose CPU runs x86-64-v3" in str(batch.status()["waiting"]))
    able = rig.start_worker("-c1", "--stages", "verify")
    (job,) = batch.wait()["jobs"]
    assert (job["verified"], job["worker"]) == (True, rig.entry(able).name)


def test_autoscaling_follows_the_queue(rig):
    worker = rig.start_worker("--autoscale", "3,0")
    assert rig.entry(worker).slots == 0
    batch = submit_blocked(rig, count=4)
    until(lambda: len(rig.entry(worker).jobs) == rig.entry(worker).slots == 3)
    (rig.folder / "gate").unlink()
    assert batch.wait()["state"] == "succeeded"
    until(lambda: rig.entry(worker).slots == 0, pause=0.5)
