import numpy as np
import pytest

from tests.ops_harness import model_of
from tests.support import build, check, fired, refusals


def written_out(peak="ReduceMax(x, [-1])", total="ReduceSum(e, [1])", more=""):
    body = f"m = {peak}\n d = Sub(x, m)\n e = Exp(d)\n s = {total}\n l = Log(s)\n y = Sub(d, l)"
    return model_of("float[3,3] x", f"{body}\n{more}")


def test_a_confident_prediction_keeps_its_small_loss():
    assert fired(check(written_out())) == ["log_softmax"]
    x = np.float32([[0, -20, -25], [3, 3, -np.inf], [1, np.nan, 0]])
    with build(written_out()) as compiled:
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
    gear = check(written_out(**change))
    assert refusals(gear, "log_softmax")
    assert not fired(gear)
