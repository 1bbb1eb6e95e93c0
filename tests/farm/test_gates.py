"""The gates on speed and accuracy, on a real worker."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gates import write_chain
from graphkiln.farm.client import open_farm
from graphkiln.farm.runs import Runs
from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.store import open_store
from graphkiln.store.objects import object_name
from graphkiln.tasks.records.jobs import new_batch_id
from graphkiln.tasks.schedules.channels import publish
from tests.commands import command
from tests.support import normal

LABEL = "chain/default-fp32-host"
WIDTH = 96


@pytest.fixture(autouse=True)
def schedule(farm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(1)
    command("schedule", "add", "live", "m.json", "--cron", "@monthly")
    yield
    command("schedule", "remove", "live")


def write(layers, seed=0, gates=None, **defaults):
    write_chain(Path("chain.onnx"), layers, seed, WIDTH)
    manifest = {"models": "chain.onnx", "defaults": defaults, "gates": gates}
    Path("m.json").write_text(json.dumps(manifest))


def run(layers, outcome="passed", **settings):
    """Return the run's document, with its job's."""
    write(layers, **settings)
    found = command("schedule", "run", "live", "--wait", "--json", status=None).json
    assert found["outcome"] == outcome, found["note"]
    return found | {"job": command("status", found["batch"], "--json").json["jobs"][0]}


def test_a_slower_model_is_timed_twice_and_held_until_its_gate_is_loosened():
    assert run(1, verify=False)["job"]["comparison"] is None
    held = run(8, "held", verify=False)
    assert held["held_by"].keys() == {"max_slowdown"}
    found = held["job"]["comparison"]
    assert f"{LABEL} is {found['slowdown']:.0%} slower" in held["note"]
    assert found["measurements"] >= 2 and found["ms"] > 2 * found["baseline_ms"]
    assert held["speeds"][LABEL]["ms"] == held["job"]["speed"]["ms"]

    again = run(8, verify=False, gates={"max_slowdown": 100})["job"]
    assert again["cached"] and again["comparison"]["measurements"] == 1
    unchanged = run(8, verify=False)["job"]
    assert (unchanged["comparison"], unchanged["worker"]) == (None, None)
    assert run(1, verify=False)["job"]["comparison"]["slowdown"] < 0
    assert run(8, verify=False, gates={"max_slowdown": "allow"})["job"]["comparison"] is None


def test_a_less_accurate_model_is_held_even_if_the_metric_and_the_data_are_new():
    np.savez("rows.npz", x=normal(WIDTH, WIDTH))
    loose = {"max_slowdown": "allow", "lost_variants": "allow"}
    run(1, measure=False, gates=loose)
    narrow = {"measure": False, "precision": "int8", "tolerance": 0.5}
    held = run(1, "held", gates=loose, **narrow)
    assert "is less accurate: its max error" in held["held_by"].pop("max_error_growth")
    assert (held["held_by"], held["job"]["comparison"]) == ({}, None)

    run(1, gates=loose | {"max_error_growth": "allow"}, **narrow)
    narrow |= {"metric": "cosine", "data": "rows.npz"}
    job = run(1, seed=1, gates=loose, **narrow)["job"]
    assert job["comparison"]["baseline_error"] == pytest.approx(job["difference"], rel=0.5)


def test_a_damaged_channel_holds_the_run_that_would_mend_it_unless_that_is_allowed():
    key = run(1, seed=2, verify=False)["job"]["sha256"]
    (open_store().folder.root / object_name(key)).unlink()
    loose = {"changed_signatures": "allow"}
    assert run(1, "held", verify=False, gates=loose)["held_by"].keys() == {"uncompared"}
    mending = run(1, verify=False, gates=loose | {"uncompared": "allow"})
    assert "has lost or damaged it" in mending["uncompared"]


def test_a_comparison_that_the_manifest_rules_out_is_noted_and_holds_nothing(monkeypatch):
    run(1, verify=False)
    assert "`measure` is off" in run(8, verify=False, measure=False)["uncompared"]
    monkeypatch.setitem(globals(), "WIDTH", 32)
    assert run(1, verify=False, gates={"changed_signatures": "allow"})["uncompared"]


def test_a_run_is_held_if_the_channel_is_no_longer_what_it_was_timed_beside():
    for layers in (8, 1):
        run(layers, verify=False)
    with open_farm() as farm:
        runs = Runs(farm)
        runs.schedules.fire_now("live")
        runs._start(runs.schedules.get("live"), new_batch_id())
        runs.schedules.change("live", lambda schedule, history: schedule.releases.pop(0))
        ended = runs.await_end("live", runs.schedules.look("live").runs[0])
    assert "The channel moved during the run" in ended.held_by["max_slowdown"]


def test_a_run_is_held_if_the_channel_got_its_first_models_meanwhile():
    run(1, "held", verify=False, gates={"unverified": "hold"})
    write(8, verify=False)
    with open_farm() as farm:
        runs = Runs(farm)
        runs.schedules.fire_now("live")
        runs._start(runs.schedules.get("live"), new_batch_id())
        runs.schedules.change("live", lambda schedule, _: publish(schedule, schedule.held))
        ended = runs.await_end("live", runs.schedules.look("live").runs[0])
    assert "The channel moved during the run" in ended.held_by["max_slowdown"]


def test_a_model_is_measured_on_the_base_of_a_target_that_no_worker_runs():
    target = next((t for t in TARGETS.values() if t.base and t.base.runs_here > t.runs_here), None)
    if target is None:
        pytest.skip("This CPU has all the extensions of its targets")
    run(8, target=target.name)
    job = run(1, target=target.name)["job"]
    assert job["verified"] and job["speed"] and job["comparison"]["slowdown"] < 0
