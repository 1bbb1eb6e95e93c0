import sys
from zlib import crc32

import numpy as np
import pytest

import graphkiln
from benchmarks.farm_rig import write_model
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.formats.sources import capture
from graphkiln.pipeline.formats.tensorflow.operators import load_tensorflow
from graphkiln.pipeline.measure import stage
from graphkiln.pipeline.measure.stage import time_model
from graphkiln.pipeline.measure.timing import Timing
from graphkiln.pipeline.stages import run_trial
from graphkiln.pipeline.trials import cores
from graphkiln.pipeline.trials.local import LocalRunner
from graphkiln.store import open_store
from tests.commands import command


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_model(tmp_path / "m.onnx", 0)


def measured(model):
    """Its data is its test's own, so that no other test's measurement is found."""
    np.savez("rows.npz", x=np.full((4, 8), crc32(bytes(model)) / 2**32, np.float32))
    flags = "--measure", "--no-verify", "--data", "rows.npz", "--json"
    return command("compile", model, *flags).json["speed"]


def run_here(runner, suspended):
    for key, trial in suspended.missing.items():
        run_trial(trial, key, runner._store)


def test_a_compile_is_measured_on_the_first_batch_of_its_data_and_only_once(model):
    np.savez("rows.npz", x=np.ones((40, 8), np.float32))
    flags = "compile", model, "--measure", "--no-verify", "--data", "rows.npz"
    summary = command(*flags, "--json").json
    assert summary["speed"]["inputs"] == "x=16x8" and not summary["notes"]
    assert f"the speedup is {summary['speed']['speedup']:.2f}x" in command(*flags).out
    assert command("compile", model, "--json").json["speed"] is None


def test_a_model_that_this_cpu_cannot_run_is_built_but_not_measured(model, monkeypatch):
    target = find_target("host")
    monkeypatch.setattr(type(target), "runs_here", False)
    with pytest.warns(UserWarning, match=f"not measured: no CPU at hand runs {target.name}"):
        assert graphkiln.compile(model, target=target.name, verify=False, measure=True).exists()


def test_a_build_is_timed_even_if_the_source_s_runtime_refuses_the_inputs(model):
    store = open_store()
    built = store.put_file(graphkiln.compile(model, verify=False))
    other = capture(str(write_model(model, 1)), store).key
    times = time_model(store, None, built, other, None)
    assert times["ms"] > 0 and times["source_ms"] is None


def test_a_measurement_without_the_source_s_runtime_is_made_again(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "graphkiln.runtime.frameworks", None)
        patch.setattr(stage, "_source_run", lambda *_: load_tensorflow("This"))
        patch.setattr(LocalRunner, "run", run_here)
        assert measured(model)["source_ms"] is None
    assert measured(model)["source_ms"]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux sets cores aside")
def test_a_measurement_on_a_shared_core_is_made_again(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cores, "_PATIENCE_SECONDS", -1)
        patch.setattr(cores.CoreClaim, "_take_one", lambda claim: None)
        assert measured(model)["ms"]
    monkeypatch.setattr(LocalRunner, "run", run_here)
    monkeypatch.setattr(stage, "race", lambda runs, seconds: dict.fromkeys(runs, Timing(7, 7, 1)))
    assert measured(model)["ms"] == 7000
