"""How the compare stage decides, on times that the tests give."""

import random
from types import SimpleNamespace

import pytest

import graphkiln
from benchmarks.gates import write_chain
from graphkiln.pipeline.formats.sources import capture
from graphkiln.pipeline.measure import comparison, timing
from graphkiln.pipeline.trials.results import TrialResult
from graphkiln.store import open_store


@pytest.mark.parametrize("seconds", [1e-4, 0.02, 0.2])
@pytest.mark.parametrize("ratio", [1.0, 1.3])
def test_a_duel_is_not_tilted_by_a_drifting_clock_and_lost_time_slices(monkeypatch, seconds, ratio):
    chance, clock = random.Random(0), SimpleNamespace(now=0.0, pace=1.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def run(cost):
        clock.pace = min(max(clock.pace * chance.uniform(0.97, 1.03), 0.5), 2)
        clock.now += cost * clock.pace + (0.012 if chance.random() < 0.2 else 0)

    for _ in range(10):
        found = timing.duel(lambda: run(ratio * seconds), lambda: run(seconds), 1.15)
        assert found.ratio == pytest.approx(ratio, rel=0.08)


@pytest.mark.parametrize(
    ("slowdowns", "verdict"),
    [([0.1], 0.1), ([0.4, 0.3], 0.3), ([0.4, 0.0, 0.1], 0.1), ([0.4, 0.0, 0.2], 0.2)],
)
def test_one_measurement_alone_never_shows_a_model_to_be_slow(slowdowns, verdict):
    keys, left = set(), iter(slowdowns)

    def run(trials):
        keys.add(trials[0].key("cpu"))
        return [TrialResult(0, {"slowdown": next(left)})]

    baseline = {"artefact": "old", "occasion": "batch"}
    found = comparison._compare_speed("new", baseline, 0.15, None, SimpleNamespace(run=run))
    assert found == {"slowdown": verdict, "measurements": len(slowdowns)}
    assert len(keys) == len(slowdowns)


def test_a_baseline_that_misses_its_tolerance_still_has_an_error_to_compare_with(tmp_path):
    store, model = open_store(), tmp_path / "chain.onnx"
    write_chain(model, 1, 0, 96)
    built = graphkiln.compile(model, tmp_path / "chain.kiln", precision="fp16", verify=False)
    old, source = store.put_file(built), capture(str(model), store).key
    strict, lax = (
        comparison.find_error(store, None, old, source, None, tolerance, "max")["baseline_error"]
        for tolerance in (1e-9, 0.1)
    )
    assert strict == lax > 1e-9
