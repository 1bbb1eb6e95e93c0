"""One real search for `precision: auto` in a schedule: killed halfway, and then never repeated."""

import signal
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.channel_sync import write_scaler
from benchmarks.farm_rig import open_rig, signal_family, until, warm_store
from graphkiln.farm.client import open_farm
from graphkiln.pipeline import fingerprint, lookups
from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.tasks.execution import request_of
from graphkiln.tasks.manifest.expansion import expand_manifest
from graphkiln.tasks.records.broker import PREFIX
from graphkiln.tasks.submission import prepare_jobs
from tests.commands import command
from tests.support import normal
from tests.trial_functions import customised, runs

WIDTH, KILLED_IN = 64, 6


def write(rig, factor=2, seed=0, more=None, **settings):
    np.savez(rig.folder / "rows.npz", x=normal(16, WIDTH, seed=seed))
    defaults = {"precision": "auto", "tolerance": 0.01, "data": "rows.npz", **settings}
    model = write_scaler(rig.folder / "m.onnx", factor, WIDTH)
    return rig.manifest([str(model)], defaults=defaults, **(more or {}))


def run():
    batch = command("schedule", "run", "nightly", "--wait", "--json").json["batch"]
    return command("status", batch, "--json").json["jobs"][0]


@pytest.fixture(scope="module")
def searched(tmp_path_factory, warm):
    """A farm whose schedule has run once, in spite of a killed worker."""
    folder = tmp_path_factory.mktemp("nightly")
    warm_store(folder / "store", like=warm)
    noting = "tests.trial_functions as ours; ours.note_real_trials"
    variables = customised(folder, f"import {noting}({str(folder / 'runs')!r}, {KILLED_IN})")
    with open_rig(folder, "--appendfsync", "no") as rig, rig.environment():
        worker = rig.start_worker(**variables)
        command("schedule", "add", "nightly", write(rig), "--cron", "@daily")
        batch = command("schedule", "run", "nightly", "--json").json["batch"]
        until(lambda: len(runs(folder / "runs")) == KILLED_IN)
        assert rig.ledger.jobs(batch)[0].stage_name == "search"
        signal_family(worker.pid, signal.SIGKILL)
        redis = rig.ledger.redis
        redis.zadd(f"{PREFIX}leases", dict.fromkeys(redis.zrange(f"{PREFIX}leases", 0, -1), 0))
        rig.start_worker(**variables)
        rig.await_end(batch, 300)
        yield rig


def searches(rig):
    return [trial for trial in runs(rig.folder / "runs") if "pipeline.search" in trial]


def test_it_finishes_and_repeats_only_the_trial_that_was_cut_short(searched):
    [last] = command("schedule", "history", "nightly", "--json").json["runs"][-1:]
    started = searches(searched)
    assert (last["outcome"], len(started) > KILLED_IN + 1) == ("passed", True)
    assert Counter(started) - Counter(set(started)) == {started[KILLED_IN - 1]: 1}


def test_nothing_else_sets_off_another_search(searched):
    write(searched)
    first, started = run(), searches(searched)
    others = {"priority": "low", "gates": {"max_slowdown": 0.5}}
    write(searched, more=others, measure=False, limits={"time": "1h"})  # Equal files, written anew.
    assert run()["sha256"] == first["sha256"]
    command("cache", "gc", "--max-size", "0", "--min-age", "0", "--keep-batches", "0s")
    write(searched)
    again = run()
    assert (again["sha256"], again["plan"]) == (first["sha256"], first["plan"])
    assert searches(searched) == started


@pytest.mark.parametrize("change", [None, "model", "data", "budget", "metric", "cpu", "compiler"])
def test_what_it_depends_on_sets_off_another_search(searched, monkeypatch, change):
    settings = {
        "model": {"factor": 3},
        "data": {"seed": 1},
        "budget": {"tolerance": 0.02},
        "metric": {"metric": "cosine"},
    }
    manifest = write(searched, **settings.get(change, {}))
    cpu = "another" if change == "cpu" else cpu_kind()
    if change == "compiler":
        monkeypatch.setattr(fingerprint, "compiler_fingerprint", lambda: "another")
    with open_farm() as farm:
        workers = [replace(worker, cpu=cpu) for worker in farm.workers()]
        [job] = prepare_jobs(expand_manifest(manifest), farm.store, workers=workers)
        plan = lookups.find_plan(request_of(job.spec, cpu), farm.store)
    assert (job.stage == 0, plan is None) == (bool(change), bool(change))
