"""`precision: auto` on real builds and errors. Times are given, so that no test depends on them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.search import measurements
from tests.commands import command, save_model
from tests.support import normal, reference

CHAIN = """g (float[1,8,64] x) => (float[1,8,64] y) {
    a = MatMul(x, first)  b = MatMul(a, delicate)  c = Sub(b, a)  y = MatMul(c, last)
}"""
DATA = {"x": normal(40, 8, 64)}
AUTO = "compile", "m.onnx", "--precision=auto", "--data=in.npz", "--metric=cosine", "--json"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, trials_in_process):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", **DATA)


def save_chain(seed):
    delicate = np.eye(64, dtype="f") + normal(64, 64, seed=1) / 1000
    save_model(CHAIN, first=normal(64, 64), delicate=delicate, last=normal(64, 64, seed=seed))


def give_times(monkeypatch, **by_precision):
    def time_variants(store, run_until, wide, variants, part):
        plans = [variant["request"]["options"]["node_precisions"] for variant in variants]
        return [[([n], by_precision.get(plan.get(n), 1)) for n in "aby"] for plan in plans]

    monkeypatch.setattr(measurements, "time_variants", time_variants)


def shown(path="m.kiln"):
    return command("inspect", path, "--json").json


def test_each_node_gets_the_fastest_precision_that_it_can_bear(monkeypatch, trials_in_process):
    save_chain(seed=2)
    give_times(monkeypatch, int8=0.25, bf16=0.5)
    built = command(*AUTO, "--tolerance=0.005").json
    assert shown()["options"]["node_precisions"] == {"a": "int8", "y": "int8"}
    assert (built["verified"], built["measured_on"]) == (True, "40 rows of the data")
    assert "2.00x as fast as fp32 on 16 rows, and proved it on 24 more." in built["notes"][0]

    unseen = {"x": normal(1, 8, 64, seed=9)}
    got, wanted = graphkiln.load("m.kiln").run(unseen)["y"], reference(onnx.load("m.onnx"), unseen)
    lengths = np.linalg.norm(got, axis=-1) * np.linalg.norm(wanted["y"], axis=-1)
    assert 0 < 1 - ((got * wanted["y"]).sum(-1) / lengths).min() < 0.005

    text = command("inspect", "m.kiln").out
    assert all(word in text for word in ("2 int8, 1 fp32", "chosen", "tolerance |....", "<=1e-"))
    command("inspect", "m.kiln", "--html", "--no-profile")
    assert '<g class="chosen">' in Path("m.html").read_text()

    trials_in_process.clear()
    assert command(*AUTO, "--tolerance=0.005").json["cached"]
    assert (
        command(*AUTO, "--tolerance=0.005", "--option=summary=none").json["sha256"]
        == built["sha256"]
    )
    Path("plan.JSON").write_text(json.dumps(shown()))
    for recorded in ("m.kiln", "plan.JSON"):
        replay = "--replay", recorded, "--option=cache=off", "--no-verify", "--json"
        again = command("compile", "m.onnx", "-o", "again.kiln", *replay).json
        assert (again["sha256"], again["cached"]) == (built["sha256"], False)
    assert not trials_in_process

    replay = "compile", "m.onnx", "-o", "again.kiln", "--replay=m.kiln", "--no-verify"
    assert "has a plan for auto" in command(*replay, "--precision=fp32", status=2).err
    assert "another source" not in command(*replay).err
    save_chain(seed=3)
    notes = command(*replay).err
    assert "built from another source" in notes
    assert "proved it" not in notes


def test_a_plan_that_fails_on_the_rows_held_back_gives_way_to_a_safer_one(monkeypatch):
    """In one row that the search does not see, an outlier drowns the other inputs of int8."""
    first = normal(64, 64)
    first[0] = 0
    text = "g (float[1,8,64] x) => (float[1,8,64] y) { y = MatMul(x, first) }"
    save_model(text, first=first)
    x = DATA["x"].copy()
    x[39, :, 0] = 1e6
    np.savez("in.npz", x=x)
    give_times(monkeypatch, int8=0.25, bf16=0.5)
    assert command(*AUTO, "--tolerance=0.005").json["verified"]
    assert shown()["options"]["node_precisions"] == {"y": "bf16"}
    assert "refuted" in command("inspect", "m.kiln").out


@pytest.mark.parametrize(
    ("seed", "times", "tolerance", "reason"),
    [
        (3, {}, 0.5, "nothing narrower is 5% faster"),
        (4, {"int8": 0.25}, 1e-7, "no plan that is clearly faster meets the tolerance"),
    ],
)
def test_it_says_why_nothing_pays(monkeypatch, seed, times, tolerance, reason):
    save_chain(seed)
    give_times(monkeypatch, **times)
    built = command(*AUTO, f"--tolerance={tolerance}").json
    assert reason in built["notes"][0]
    assert "node_precisions" not in shown()["options"]


@pytest.mark.skipif(not find_target("x86-64-v3").runs_here, reason="needs AVX2")
def test_on_avx2_weights_get_7_bits_and_only_what_gains_is_measured(monkeypatch):
    save_chain(seed=7)
    give_times(monkeypatch, int8=0.25)
    assert command(*AUTO, "--tolerance=0.005", "--target=x86-64-v3").json["verified"]
    options = shown()["options"]
    assert options["reduce_range"]
    plans = options["search_report"]["plans"]
    assert [p["nodes"] for p in plans if p.get("error") is None] == [{"fp16": 3}, {"bf16": 3}]


def test_a_search_that_is_out_of_time_proves_what_it_has(monkeypatch, trials_in_process):
    save_chain(seed=5)
    give_times(monkeypatch, int8=0.25)
    built = command(*AUTO, "--tolerance=0.005", "--option=search_seconds=1e-6").json
    assert built["verified"]
    assert "used up its 1e-06 seconds" in built["notes"][1]
    assert "measure_alone" not in trials_in_process


def test_it_times_for_real_and_leaves_pinned_nodes_alone():
    save_chain(seed=6)
    keys = "--metric=top1", "--tolerance=0.2", "--option=node_precisions.a=fp16"
    assert command(*AUTO, *keys).json["difference"] <= 0.2
    options = shown()["options"]
    assert options["node_precisions"]["a"] == "fp16"
    assert [layer["nodes"] for layer in options["search_report"]["layers"]] == [["b"], ["y"]]
    assert all(plan["ms"] > 0 for plan in options["search_report"]["plans"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "needs data and a tolerance"),
        ({"tolerance": 0.1}, "needs data\\."),
        ({"tolerance": 0.1, "data": {"x": normal(3, 8, 64)}}, "too little data .*: 3 rows"),
    ],
)
def test_it_says_what_it_lacks(keywords, message):
    save_chain(seed=2)
    with pytest.raises(graphkiln.GraphKilnError, match=message):
        graphkiln.compile("m.onnx", precision="auto", **keywords)


def test_rows_that_fill_only_one_run_are_too_few():
    save_model("g (float[32,64] x) => (float[32,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    with pytest.raises(graphkiln.GraphKilnError, match="21 rows that the model takes in one run"):
        graphkiln.compile("m.onnx", precision="auto", tolerance=0.1, data={"x": normal(21, 64)})


def test_repeated_rows_prove_nothing(monkeypatch):
    save_chain(seed=2)
    give_times(monkeypatch, int8=0.25, bf16=0.5)
    np.savez("in.npz", x=DATA["x"][[0] * 64])
    assert "1 distinct row in all" in command(*AUTO[:-1], "--tolerance=0.005", status=2).err
    np.savez("in.npz", x=DATA["x"][np.arange(64) % 10])
    notes = command(*AUTO, "--tolerance=0.005").json["notes"]
    assert "on 5 rows, and proved it on 5 more" in notes[0]
    assert "10 distinct rows are little data" in notes[1]


def test_a_node_that_a_plan_names_and_the_model_lacks_is_reported_once():
    save_chain(seed=2)
    options = {"node_precisions": {"gone": "int8"}, "activation_ranges": {"gone": [0, 1]}}
    with pytest.raises(graphkiln.GraphKilnError) as caught:
        graphkiln.compile("m.onnx", options=options)
    assert str(caught.value).count("has no node") == 1
