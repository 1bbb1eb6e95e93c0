import numpy as np
import pytest

import graphkiln
from benchmarks.farm_rig import write_model
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.formats.sources import capture
from graphkiln.pipeline.measure.stage import time_model
from graphkiln.store import open_store
from tests.commands import command


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_model(tmp_path / "m.onnx", 0)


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
