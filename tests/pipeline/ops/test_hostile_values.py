"""Operators on the values that noise never has, beside ONNX Runtime."""

import numpy as np
import pytest

from tests.ops_harness import lines, model_of
from tests.support import build, check, reference

MOST = np.finfo(np.float32).max
SIZES = [
    0,
    1,
    2,
    3,
    0.5,
    2.5,
    41,
    82,
    0.1,
    1e-7,
    1e-20,
    20,
    88.5,
    104,
    2**24 + 2,
    1e9,
    MOST,
    np.inf,
]
VALUES = np.float32([*SIZES, *(-float(size) for size in SIZES), np.nan])
FUNCTIONS = """
    Relu LeakyRelu Elu Selu Celu ThresholdedRelu Softplus Mish Softsign Shrink Sigmoid HardSigmoid
    HardSwish Gelu Tanh Erf Exp Log Sqrt Reciprocal Sign Round Floor Ceil Sin Cos Tan Atan Asinh
"""


def assert_each_close(model, feeds, rtol, atol=0):
    with build(model) as compiled:
        got = compiled.run(feeds)
    for name, wanted in reference(model, feeds).items():
        np.testing.assert_allclose(got[name], wanted, rtol, atol, err_msg=name)


def test_functions_of_one_value():
    model = model_of("float[n] x", lines("{}(x)", FUNCTIONS.split()))
    assert_each_close(model, {"x": VALUES}, rtol=2e-5, atol=2e-7)


def test_divisions_and_whole_powers_round_once():
    body = lines("Pow(x, {})", [2.0, 4.0, -1.0, -2.0])
    body += lines("{}(x, column)", ["Div", "Mod<fmod=1>"]) + "q = Div(x, 41.0)\n"
    model = model_of("float[n] x, float[n,1] column", body)
    assert_each_close(model, {"x": VALUES, "column": VALUES[:, None]}, rtol=0)


def test_an_odd_exponent_beyond_float32_stays_odd():
    feeds = {"x": np.float32([-1, 1]), "n": np.array([2**24 + 1, 3])}
    check(model_of("float[2] x, int64[2] n", "y = Pow(x, n)"), feeds)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Clip<max=6.0>(x)", 9),
        ("y = Clip(x, , 6.0)", 20),
        ("p = MatMul(x, w)\ny = Clip(p, 1.0)", 20),
    ],
)
def test_a_missing_bound_of_clip_is_the_largest_float(body, opset):
    model = model_of("float[n,1] x", body, opset, w=np.ones((1, 40), np.float32))
    assert_each_close(model, {"x": VALUES[:, None]}, rtol=0)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_norm_of_integers_saturates(dtype):
    x = np.array([[3, 4], [np.iinfo(dtype).max] * 2], dtype)
    check(model_of(f"{dtype}[2,2] x", "y = ReduceL2(x, [1])"), {"x": x})
