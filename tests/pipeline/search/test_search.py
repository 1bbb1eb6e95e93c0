import json

import numpy as np
import pytest

import graphkiln
from tests.support import assert_same, build, kernels, normal, parse, reference


def options_of(model):
    return json.loads(model.description.options)


CHAIN = """g (float[n,32] x) => (float[n,32] y) {
    a = MatMul(x, first)  b = MatMul(a, delicate)  c = Sub(b, a)  y = MatMul(c, last)
}"""


def test_a_tolerance_keeps_in_fp32_the_nodes_that_break_it_and_no_others():
    # Near the identity, rounding swamps what is left after the subtraction.
    delicate = np.eye(32, dtype="f") + normal(32, 32, seed=1) / 1000
    model = parse(CHAIN, first=normal(32, 32), delicate=delicate, last=normal(32, 32, seed=2))
    with pytest.raises(graphkiln.GraphKilnError, match="does not match"):
        build(model, precision="int8", verify=True)
    tuned = build(model, precision="int8", tolerance=0.03, verify=True)
    assert options_of(tuned)["node_precisions"] == {"b": "fp32"}
    assert "Kept in fp32: b." in tuned.description.notes
    assert "node_precisions" not in options_of(build(model, precision="int8", tolerance=10))


def test_calibration_measures_every_sample_and_computes_in_integers():
    text = "g (float[4,64] x) => (float[4,64] y) { p = Gemm<transB=1>(x, w, b)  y = Relu(p) }"
    model, x = parse(text, w=normal(64, 64), b=normal(64)), normal(40, 64).clip(-2, 2)
    x[-1, 0] = 4
    keywords = {"precision": "int8", "options": {"calibrate": True}}
    calibrated = build(model, data={"x": x}, verify=True, **keywords)
    assert options_of(calibrated)["activation_ranges"] == {"p": [-2, 4]}
    assert any("integer" in kernel for kernel in kernels(calibrated.description.gears[0]))
    assert_same(calibrated.run({"x": x[-4:]}), reference(model, {"x": x[-4:]}), 0.02)
    with pytest.raises(graphkiln.GraphKilnError, match="no data to calibrate"):
        build(model, **keywords)
