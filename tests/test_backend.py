import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import backend
from tests.ops_harness import model_of
from tests.support import normal


def test_inputs_go_by_order_or_name_and_outputs_come_by_both():
    prepared = backend.prepare(model_of("float[n] a, float[n] b", "y = Sub(a, b)"), fallback=False)
    a, b = normal(3), normal(3, seed=1)
    np.testing.assert_array_equal(prepared.run([a, b])[0], a - b)
    np.testing.assert_array_equal(prepared.run({"b": a, "a": b})["y"], b - a)
    with pytest.raises(graphkiln.GraphKilnError, match="takes 2 inputs, but 1"):
        prepared.run(a)


def test_axes_are_bound_anew_for_each_value():
    model = model_of("float[2,3] x, int64[1] axes", "y = ReduceSum<keepdims=0>(x, axes)")
    prepared = backend.prepare(model, fallback=False)
    for seed, axis in enumerate([0, 1, 0]):
        x = normal(2, 3, seed=seed)
        np.testing.assert_allclose(prepared.run([x, np.array([axis])]).y, x.sum(axis), rtol=1e-6)
    with pytest.raises(graphkiln.GraphKilnError, match="'axes' is missing"):
        prepared.run({"x": x})


def test_one_node_runs_in_the_opset_asked_for():
    x = normal(2, 2, 3)
    (y,) = backend.run_node(onnx.helper.make_node("Softmax", ["x"], ["y"]), [x], opset_version=11)
    np.testing.assert_allclose(y.sum((1, 2)), 1, rtol=1e-6)


def test_what_cannot_run_is_not_compatible():
    model = model_of("string[2] s", "y = StringConcat(s, s)")
    assert backend.is_compatible(model)
    assert not backend.is_compatible(model, fallback=False)
    assert not backend.is_compatible(model, "CUDA")
