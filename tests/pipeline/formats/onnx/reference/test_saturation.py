import numpy as np
import pytest

from tests.contrib_harness import contrib_model
from tests.support import build


@pytest.mark.parametrize(
    "body",
    [
        "q, s, z = DynamicQuantizeLinear(x)\n y = MatMulInteger(q, w, z)\n u = Neg(s)",
        "q = QuantizeLinear(x, 0.001, zero)\n"
        "y = QLinearMatMul(q, 1.0, zero, w, 1.0, w_zero, 9e3, zero)",
        "y = ms.DynamicQuantizeMatMul(x, w, 0.01)",
    ],
)
def test_weights_that_saturate_the_reference_do_not_fail_a_correct_model(body):
    constants = {"w": np.full((64, 8), 127, np.int8), "w_zero": np.int8(3), "zero": np.uint8(0)}
    build(contrib_model("float[4,64] x", body, **constants), verify=True, tolerance=1e-5).close()


def test_so_too_for_activations_that_have_no_zero_point():
    model = contrib_model("uint8[4,64] x", "y = MatMulInteger(x, w)", w=np.full((64, 8), 127, "i1"))
    build(model, verify=True).close()
