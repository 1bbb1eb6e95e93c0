import ctypes
import math

import numpy as np
import pytest

from tests.kernel_harness import build, guarded, pointer

FUNCTIONS = {  # The reference, where it is compared, and the error that vector.h states.
    "exp": (np.exp, (-87, 88), 2e-7),
    "erf": (np.vectorize(math.erf), (-6, 6), 5e-7),
    "tanh": (np.tanh, (-12, 12), 5e-7),
}
SOURCE = '#include "vector.h"\n' + "".join(
    f"""void map_{name}(float *x, int64_t n) {{
        for (; n > 0; n -= LANES, x += LANES)
            vector_store_first(x, vector_{name}(vector_load_first(x, n)), n);
    }}"""
    for name in FUNCTIONS
)


def evaluate(name, x):
    y = guarded(x)
    getattr(build(source=SOURCE), f"map_{name}")(pointer(y), ctypes.c_int64(y.size))
    return y


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_stated_relative_error(name):
    reference, limits, error = FUNCTIONS[name]
    x = np.concatenate([np.linspace(*limits, 50_001), np.logspace(-30, 0, 100)], dtype=np.float32)
    np.testing.assert_allclose(evaluate(name, x), reference(x.astype(float)), rtol=error)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_passes_nan_on_and_reaches_its_limits(name):
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 0], np.float32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(evaluate(name, x), FUNCTIONS[name][0](x))
