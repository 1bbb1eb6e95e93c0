"""The metrics `cosine` and `top1`, against their definitions in NumPy."""

from pathlib import Path

import numpy as np
import pytest

import graphkiln
from graphkiln.pipeline.verify.compare import gauge_rows
from graphkiln.pipeline.verify.metrics import gauge_by
from tests.commands import command, save_model
from tests.support import normal

PRODUCT = "g (float[{0},5,8] x) => (float[{0},5,6] y) {{ y = MatMul(x, w) }}"
VERIFY = "verify", "m.kiln", "--against", "other.onnx", "--data", "in.npz"
W, OTHER, X = normal(8, 6), normal(8, 6) + normal(8, 6, seed=1) / 5, normal(37, 5, 8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def defined_error(metric, got, wanted):
    if metric == "top1":
        return (got.argmax(-1) != wanted.argmax(-1)).mean()
    lengths = np.linalg.norm(got, axis=-1) * np.linalg.norm(wanted, axis=-1)
    return 1 - ((got * wanted).sum(-1) / lengths).min()


@pytest.mark.parametrize("batch", ["1", "4", "batch"])
@pytest.mark.parametrize("metric", ["cosine", "top1"])
def test_the_error_is_the_defined_one_over_all_rows_each_counted_once(metric, batch):
    # Only the data judges a narrow precision. These weights are too few to be narrowed.
    graphkiln.compile(save_model(PRODUCT.format(batch), w=W), precision="fp16", verify=False)
    save_model(PRODUCT.format(batch), "other.onnx", w=OTHER)
    np.savez("in.npz", x=X)
    error = defined_error(metric, X @ W, X @ OTHER)
    found = command(*VERIFY, "--metric", metric, f"--tolerance={error * 1.001}", "--json").json
    assert (found["metric"], found["measured_on"]) == (metric, "37 rows of the data")
    assert found["difference"] == pytest.approx(error, rel=1e-4)
    refusal = command(*VERIFY, "--metric", metric, f"--tolerance={error * 0.999}", status=1).err
    assert ("in cosine at" if metric == "cosine" else "of 185 positions") in refusal


def test_the_file_remembers_its_metric_with_its_tolerance():
    graphkiln.compile(save_model(PRODUCT.format("n"), w=W), metric="cosine", tolerance=0.005)
    shown = command("inspect", "m.kiln", "--json").json
    assert (shown["metric"], shown["tolerance"]) == ("cosine", 0.005)
    again = "verify", "m.kiln", "--against", "m.onnx"
    assert "cosine error" in command(*again).out
    assert command(*again, "--metric=max", "--json").json["tolerance"] == 2e-4
    assert "top1 has no default tolerance" in command(*again, "--metric=top1", status=2).err
    with pytest.raises(graphkiln.GraphKilnError, match="The metric is 'mean'"):
        graphkiln.compile("m.onnx", metric="mean", tolerance=0.1)


def test_an_agreement_is_not_taken_for_a_tolerance():
    model = save_model(PRODUCT.format("n"), w=W)
    with pytest.raises(graphkiln.GraphKilnError, match=r"(?s)almost any model.*Try 0\.005\."):
        graphkiln.compile(model, metric="cosine", tolerance=0.995)
    Path("b.yaml").write_text("models: [{path: m.onnx, metric: top1, tolerance: 2}]")
    assert "Try 0.01, which is 1%." in command("plan", "b.yaml", status=2).err


@pytest.mark.parametrize("metric", ["cosine", "top1"])
def test_an_output_without_vectors_does_not_pass_unjudged(metric):
    text = "g (float[n,8] x) => (float[n,1] y) { y = MatMul(x, w) }"
    np.savez("in.npz", x=normal(9, 8))
    save_model(text, w=normal(8, 1))
    keys = "--data=in.npz", "--metric", metric, "--tolerance=0.01"
    assert "by max where an output has no vectors" in command("compile", "m.onnx", *keys).out
    save_model(text, "other.onnx", w=2 * normal(8, 1))
    assert "is off by 0.5" in command(*VERIFY, status=1).err


def row_errors(metric, got, wanted, counted=None):
    gauge = gauge_rows(np.float32(wanted), len(wanted), counted)
    return gauge_by(metric, gauge, len(wanted), True).row_errors(np.float32(got)).tolist()


def test_zeros_ties_padding_and_nan():
    nan = np.nan
    assert row_errors("cosine", [[0, 0], [0, 0], [nan, 3]], [[0, 0], [1, 0], [nan, 1]]) == [0, 1, 0]
    assert row_errors("top1", [[1, 2], [1, 2]], [[3, 3], [4, 3]]) == [0, 1]
    for metric in ("cosine", "top1"):
        assert row_errors(metric, [[nan, 1], [2, 1]], [[2, 1], [2, 1]]) == [np.inf, 0]
        got, wanted = [[[2, 1], [nan, 9]]], [[[2, 1], [2, 1]]]
        assert row_errors(metric, got, wanted, np.array([[[True], [False]]])) == [0]
