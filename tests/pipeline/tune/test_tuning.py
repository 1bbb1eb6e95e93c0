"""Tuning real models, and building by a bank. No test depends on which candidate is faster."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import graphkiln
from graphkiln.pipeline.bank import Bank, Record
from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.fingerprint import kernels_fingerprint
from graphkiln.pipeline.measure.timing import VOTING_ROUNDS
from graphkiln.pipeline.tune import measurements, tuner
from graphkiln.runtime import read_description
from tests.commands import command, save_model
from tests.support import normal

pytestmark = pytest.mark.usefixtures("bank")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measurements, "_RACE_SECONDS", 0)


def dense(rows, seed=0, depth=32):
    """Each test takes its own number of rows, since the store keeps what was found."""
    text = f"g (float[{rows},{depth}] x) => (float[{rows},48] y) {{ y = MatMul(x, w) }}"
    return save_model(text, f"m{seed}.onnx", w=normal(depth, 48, seed=seed))


def build(model, *flags, output="m.kiln"):
    return command("compile", model, "-o", output, "--json", *flags).json


def chosen(path="m.kiln", kind="FloatLinear"):
    [found] = (each for each in read_description(path).choices if each.problem.startswith(kind))
    return found


def record_for(problem, choice, **changes):
    scope = kernels_fingerprint(), find_target("host").name, cpu_kind(), ""
    return replace(Record(*scope, problem, choice, 1.5), **changes)


def test_a_second_model_with_the_same_problems_repeats_no_trial(bank, trials_in_process):
    summary = build(dense(70), "--tune")
    assert (summary["tuning"]["timed"], summary["verified"]) == (1, True)
    [record], first = bank.read(), chosen()
    assert (record.problem, record.choice, record.cpu) == (first.problem, first.choice, cpu_kind())
    assert {"gemm", "strassen"} <= set(record.tried)
    assert "race" in trials_in_process
    assert build(dense(70), "--tune")["cached"]

    trials_in_process.clear()
    assert build(dense(70, seed=1), "--tune")["tuning"]["timed"] == 0
    assert (trials_in_process, chosen()) == (["recall", "survey"], first)


def test_a_confirmation_has_a_speedup_for_each_of_its_rounds(monkeypatch, trials_in_process):
    monkeypatch.setattr(tuner, "_TO_WIN", 0)  # Whatever runs leads.
    votes = []
    monkeypatch.setattr(tuner, "is_clearly_over", lambda ratios, limit: votes.append(ratios))
    assert build(dense(60), "--tune", "--no-verify")["tuning"]["improved"] == 0
    assert {len(ratios) for ratios in votes} == {VOTING_ROUNDS}
    assert all(ratio > 0 for ratios in votes for ratio in ratios)


def test_what_is_tuned_for_one_model_serves_no_other(bank, trials_in_process):
    build(dense(71), "--option=aoe_mode=1", "--option=ge.mdl_bank_path=models")
    [record] = Bank.in_folder("models").read()
    Bank.in_folder("models").add([replace(record, choice="gemm blocking.rows=64", speedup=99.0)])
    bank.clear(keep_current=False)
    for seed, expected in enumerate(["gemm blocking.rows=64", "gemm"]):
        build(dense(71, seed), "--option=ge.mdl_bank_path=models")
        assert chosen().choice == expected


def test_a_bank_folder_that_cannot_be_used_is_named():
    model = dense(77)
    refused = command("compile", model, "--tune", f"--option=operator_bank={model}/b", status=2)
    assert "operator_bank names" in refused.err
    Path("b").mkdir()
    Path("b/graphkiln").touch()
    assert "The bank at" in command("compile", model, "--option=operator_bank=b", status=3).err


def test_a_tuning_says_when_its_time_ran_out(bank, trials_in_process):
    summary = build(dense(72), "--tune", "--option=search_seconds=1e-9")
    assert any("ran out of time" in note for note in summary["notes"])
    assert (bank.read(), "race" in trials_in_process) == ([], False)


def test_a_later_build_takes_the_bank_s_choice_and_replays_without_it(bank, monkeypatch, tmp_path):
    plain = build(model := dense(73), output="plain.kiln")
    bank.add([record_for(chosen("plain.kiln").problem, "strassen")])
    banked = build(model)
    assert (chosen().choice, banked["verified"], banked["cached"]) == ("strassen", True, False)
    assert build(model)["cached"]
    shown = command("inspect", "m.kiln", "--nodes").out
    assert all(text in shown for text in ("tuned   1 problem", "strassen"))
    for flag in ("--option=search=false", "--replay=plain.kiln"):
        assert build(model, flag, output="again.kiln")["sha256"] == plain["sha256"]

    Path("m.json").write_text(command("inspect", "m.kiln", "--json").out)
    bank.clear(keep_current=False)
    assert build(model, output="again.kiln")["sha256"] == plain["sha256"]
    monkeypatch.setenv("GRAPHKILN_STORE", str(tmp_path / "empty"))
    assert build(model, "--replay=m.json", output="again.kiln")["sha256"] == banked["sha256"]


def test_problems_with_one_key_and_other_candidates_replay(bank):
    ports = "(float[a,32] x, float[b,32] u) => (float[a,48] y, float[b,48] v)"
    text = f"g {ports} {{ y = MatMul(x, w)  v = MatMul(u, w) }}"
    model, dims = save_model(text, w=normal(32, 48)), ["--dim=a=1..900", "--dim=b=1..400"]
    build(model, *dims)
    choices = {"gemm blocking.rows=512": 2.0, "gemm blocking.rows=64": 1.5}
    bank.add(record_for(chosen().problem, choice, speedup=s) for choice, s in choices.items())
    banked = build(model, *dims)
    assert build(model, "--replay=m.kiln", output="again.kiln")["sha256"] == banked["sha256"]


@pytest.mark.parametrize(
    "change",
    [
        {"cpu": "another"},
        {"target": "graviton2"},
        {"kernels": "0" * 16},
        {"model": "0" * 64},
        {"choice": "gemm blocking.rows=-1"},
    ],
)
def test_a_foreign_entry_is_not_taken(bank, change):
    plain = build(model := dense(74), "--no-verify")
    bank.add([replace(record_for(chosen().problem, "strassen"), **change)])
    assert build(model, "--no-verify")["sha256"] == plain["sha256"]


@pytest.mark.parametrize("flag", ["--tolerance=1e-3", "--option=plain_arithmetic=true"])
def test_a_build_with_a_limit_on_its_error_takes_no_method_that_rounds_more(bank, flag):
    build(model := dense(75), flag)
    runner_up = record_for(chosen().problem, "gemm blocking.rows=64", speedup=1.1)
    bank.add([record_for(chosen().problem, "strassen"), runner_up])
    build(model, flag)
    assert chosen().choice == runner_up.choice


def test_a_forced_choice_comes_before_the_bank_s_and_says_if_it_is_none(bank):
    build(model := dense(76))
    bank.add([record_for(problem := chosen().problem, "strassen")])
    graphkiln.compile(model, "m.kiln", options={"kernel_choices": {problem: "gemm"}})
    assert chosen().choice == "gemm"
    notes = build(model, f"--option=kernel_choices={json.dumps({problem: 'quick'})}")["notes"]
    assert any("'quick' has no effect" in note for note in notes)


@pytest.mark.parametrize(
    "body",
    [
        "e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t)",
        "t = Transpose(w)  p = MatMul(x, t)  j = ArgMax<axis=1, keepdims=0>(p)  y = Gather(w, j)",
    ],
)
def test_a_tied_embedding_is_stored_once_whatever_the_bank_says(bank, body):
    text = f"g (int64[9] i, float[9,64] x) => (float[9,n] y) {{ {body} }}"
    plain = build(model := save_model(text, w=normal(2000, 64)))
    bank.add([record_for(chosen().problem, "strassen")])
    banked = build(model)
    assert chosen(kind="PackedColumns").choice == chosen().choice
    assert (banked["verified"], banked["bytes"] < plain["bytes"] + 100_000) == (True, True)


def test_a_matrix_that_only_has_a_tied_embedding_s_shape_is_tuned(bank):
    body = "e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t)  s = Relu(e)  z = MatMul(s, v)"
    text = f"g (int64[8] i) => (float[8,200] y, float[8,200] z) {{ {body} }}"
    build(model := save_model(text, w=normal(200, 64), v=normal(64, 200, seed=1)), "--no-verify")
    bank.add(record_for(each.problem, "strassen") for each in read_description("m.kiln").choices)
    assert build(model)["verified"]
    products = [c for c in read_description("m.kiln").choices if "FloatLinear" in c.problem]
    assert {product.choice for product in products} == {"gemm", "strassen"}
    assert chosen(kind="PackedColumns").choice == "gemm"
