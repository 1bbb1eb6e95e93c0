"""Fitting a precision to a tolerance, on real builds."""

import json

import numpy as np
import pytest

import graphkiln
from graphkiln.pipeline.engines.cpu.targets import TARGETS, find_target
from graphkiln.pipeline.search.stand_ins import multiplies_bf16, stand_in
from tests.commands import command, save_model
from tests.support import assert_same, build, kernels, normal, parse, reference

pytestmark = pytest.mark.usefixtures("trials_in_process")

CHAIN = """g (float[n,32] x) => (float[n,32] y) {
    a = MatMul(x, first)  b = MatMul(a, delicate)  c = Sub(b, a)  y = MatMul(c, last)
}"""
# Near the identity, rounding swamps what is left after the subtraction.
WEIGHTS = {
    "first": normal(32, 32),
    "delicate": np.eye(32, dtype="f") + normal(32, 32, seed=1) / 1000,
    "last": normal(32, 32, seed=2),
}


def options_of(model):
    return json.loads(model.description.options)


@pytest.mark.parametrize("tolerance", [0.03, None])
def test_the_nodes_that_break_the_tolerance_stay_in_fp32_and_no_others(tolerance):
    fitted = build(parse(CHAIN, **WEIGHTS), precision="int8", tolerance=tolerance, verify=True)
    assert options_of(fitted)["node_precisions"] == {"b": "fp32"}
    assert "Kept in fp32: b." in fitted.description.notes


def test_nothing_is_kept_wide_without_need_or_with_the_search_off():
    model = parse(CHAIN, **WEIGHTS)
    assert "node_precisions" not in options_of(build(model, precision="int8", tolerance=10))
    with pytest.raises(graphkiln.GraphKilnError, match="does not match"):
        build(model, precision="int8", verify=True, options={"search": False})


def test_a_node_in_a_subgraph_is_kept_wide():
    text = """g (float[4,32] x, bool flag) => (float[4,32] y) {
        a = MatMul(x, first)
        c = If(flag) <
            then_branch = t () => (float[4,32] d) { b = MatMul(a, delicate)  d = Sub(b, a) },
            else_branch = e () => (float[4,32] f) { f = Neg(a) }>
        y = MatMul(c, last)
    }"""
    data = {"x": normal(8, 32), "flag": np.array(True)}
    fitted = build(parse(text, **WEIGHTS), precision="int8", data=data, verify=True)
    assert "Kept in fp32: b." in fitted.description.notes


def test_a_calibrated_gemm_with_transposed_weights_is_ranked():
    text = CHAIN.replace("MatMul(c, last)", "Gemm<transB=1>(c, last)").replace("32] y", "8] y")
    model = parse(text, **WEIGHTS | {"last": normal(8, 32, seed=2)})
    given = {"data": {"x": normal(16, 32)}, "options": {"calibrate": True}}
    fitted = build(model, precision="int8", tolerance=0.1, **given)
    assert options_of(fitted)["node_precisions"] == {"b": "fp32"}


def test_a_target_that_this_machine_cannot_run_is_fitted_on_one_that_it_can(tmp_path):
    source = save_model(CHAIN, tmp_path / "m.onnx", **WEIGHTS)
    path, target = tmp_path / "m.kiln", "--target=macos-arm64"
    built = command("compile", source, "-o", path, "--precision=int8", target, "--json").json
    assert "Kept in fp32: b." in built["notes"]


@pytest.mark.parametrize("name", TARGETS)
def test_a_stand_in_rounds_as_the_target_does_if_any_here_can(name):
    target, here = TARGETS[name], stand_in(TARGETS[name], rounds_bf16=True)
    assert here.runs_here
    can_round = multiplies_bf16(find_target("host"))
    assert multiplies_bf16(here) == (multiplies_bf16(target) and can_round)


def test_calibration_measures_every_sample_and_computes_in_integers():
    text = "g (float[4,64] x) => (float[4,64] y) { p = Gemm<transB=1>(x, w, b)  y = Relu(p) }"
    model, x = parse(text, w=normal(64, 64), b=normal(64)), normal(40, 64).clip(-2, 2)
    keywords = {"precision": "int8", "options": {"calibrate": True}}
    without_last = build(model, data={"x": x}, **keywords)
    x[-1, 0] = 40
    calibrated = build(model, data={"x": x}, verify=True, **keywords)
    ranges = [options_of(each)["activation_ranges"]["p"] for each in (without_last, calibrated)]
    assert ranges[0] != ranges[1]
    assert any("integer" in kernel for kernel in kernels(calibrated.description.gears[0]))
    assert_same(calibrated.run({"x": x[-4:]}), reference(model, {"x": x[-4:]}), 0.02)
    with pytest.raises(graphkiln.GraphKilnError, match="no data to calibrate"):
        build(model, **keywords)
