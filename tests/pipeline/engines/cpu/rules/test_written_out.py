"""Operators that an exporter has written out, and their look-alikes."""

import numpy as np
import pytest

from tests.ops_harness import check_sizes, model_of
from tests.support import build, check, fired, normal, refusals


def group_norm(rows, shape="s"):
    body = f"""s = Shape(x)
        rows = Reshape(x, {rows})
        normalised = InstanceNormalization<epsilon=0.1>(rows, scale, bias)
        y = Reshape(normalised, {shape})"""
    return model_of("float[n,6,h,4] x", body, scale=normal(rows[1]), bias=normal(rows[1], seed=1))


def test_groups_of_channels_are_normalised_where_they_lie():
    gear = check_sizes(group_norm([0, 3, -1]), {"n": 2, "h": 5}, {"n": 1, "h": 1})
    assert fired(gear) == ["group_normalization"]


@pytest.mark.parametrize(
    "model",
    [group_norm([0, 4, -1]), group_norm([1, 3, -1]), group_norm([0, 3, -1], [0, -1, 4])],
    ids=["rows cut channels", "rows span images", "the shape changes"],
)
def test_other_rows_are_left_alone(model):
    assert not fired(check_sizes(model, {"n": 2, "h": 5}))


def log_softmax(peak="ReduceMax(x, [-1])", total="ReduceSum(e, [1])", more=""):
    body = f"m = {peak}\n d = Sub(x, m)\n e = Exp(d)\n s = {total}\n l = Log(s)\n y = Sub(d, l)"
    return model_of("float[3,3] x", f"{body}\n{more}")


def test_a_confident_prediction_keeps_its_small_loss():
    assert fired(check(log_softmax())) == ["log_softmax"]
    x = np.float32([[0, -20, -25], [3, 3, -np.inf], [1, np.nan, 0]])
    with build(log_softmax()) as compiled:
        y = compiled.run({"x": x})["y"]
    wanted = [-np.exp(-20) - np.exp(-25), -np.log(2), np.nan]
    np.testing.assert_allclose(y[:, 0], wanted, rtol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"total": "ReduceSum(e, [0])"},
        {"peak": "ReduceMax<keepdims=0>(x, [1])"},
        {"more": "p = Div(e, s)"},
    ],
)
def test_look_alikes_are_refused(change):
    gear = check(log_softmax(**change))
    assert refusals(gear, "log_softmax")
    assert not fired(gear)
