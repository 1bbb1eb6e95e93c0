import numpy as np
import pytest

from tests.kernel_harness import SIXTEEN_LANES, TARGET, guarded
from tests.matmul_harness import call
from tests.ops_harness import check_sizes, model_of
from tests.support import kernels, normal


def run_kernel(x, logarithmic, target=TARGET, in_place=False):
    given = guarded(x, front=in_place)
    y = given if in_place else guarded(np.zeros_like(x))
    fields = {"rows": len(x), "length": x.shape[1], "input": given, "output": y}
    call("softmax", fields | {"logarithmic": logarithmic}, threads=2, target=target)
    return y


def exact(x, logarithmic):
    with np.errstate(invalid="ignore"):
        gaps = x.astype(float) - x.max(axis=1, keepdims=True)
    logarithms = gaps - np.log(np.exp(gaps).sum(axis=1, keepdims=True))
    return logarithms if logarithmic else np.exp(logarithms)


@pytest.mark.parametrize("logarithmic", [0, 1])
@pytest.mark.parametrize("target", [TARGET, SIXTEEN_LANES], ids=["host", "sixteen-lanes"])
def test_each_element_of_a_row_of_any_length_is_accurate(target, logarithmic):
    for length in [*range(1, 140), 4096, 4133, 300_001]:
        x = normal(3, length) * np.float32([[3], [0], [1e-3]])
        for in_place in False, True:
            y = run_kernel(x, logarithmic, target, in_place)
            np.testing.assert_allclose(y, exact(x, logarithmic), rtol=3e-6)


@pytest.mark.parametrize("logarithmic", [0, 1])
@pytest.mark.parametrize("place", [0, 33, 42])
def test_extreme_elements_give_what_the_formula_gives(place, logarithmic):
    x = normal(7, 43)
    x[:, place] = np.nan, np.inf, -np.inf, 20, -95, -3e38, -np.inf
    x[-1] = -np.inf
    y, wanted = run_kernel(x, logarithmic), exact(x, logarithmic)
    np.testing.assert_allclose(y, wanted, rtol=1e-5, atol=2e-45)
    assert y[2, place] == wanted[2, place]


def test_only_long_rows_call_the_kernel():
    body = """
        rows = Softmax(x)
        logarithms = LogSoftmax(rows)
        columns = Softmax<axis=0>(x)
        short = Softmax(few)
        folded = Softmax(table)
    """
    model = model_of("float[N,L] x, float[4,5] few", body, table=normal(2, 90))
    gear = check_sizes(model, {"N": 3, "L": 70}, {"N": 2, "L": 3}, {"N": 0, "L": 9})
    assert kernels(gear).count("softmax") == 2
