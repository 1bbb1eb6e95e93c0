import ctypes

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from graphkiln.pipeline.engines.cpu.targets import find_target
from tests.kernel_harness import TARGET, build, pointer

SOURCE = """
#define CAST(name, From, To) \\
    void name(const From *x, To *y, int count) { for (int i = 0; i < count; i++) y[i] = x[i]; }
CAST(float16_float32, _Float16, float)
CAST(float16_float64, _Float16, double)
CAST(float32_float16, float, _Float16)
CAST(float64_float16, double, _Float16)
CAST(float32_bfloat16, float, __bf16)
"""
OLDEST = find_target("x86-64-v2") if "x86_64" in TARGET.cpu_features else TARGET


def check_cast(x, dtype):
    y = np.empty(x.shape, dtype)
    cast = getattr(build(source=SOURCE, target=OLDEST), f"{x.dtype.name}_{y.dtype.name}")
    cast(pointer(x), pointer(y), ctypes.c_int(x.size))
    numbers = x == x
    assert_array_equal(y[numbers].view(np.uint8), x[numbers].astype(dtype).view(np.uint8))
    assert (y[~numbers] != y[~numbers]).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("wide", "narrow"),
    [(np.float32, np.float16), (np.float64, np.float16), (np.float32, ml_dtypes.bfloat16)],
)
def test_narrowing_rounds_every_value_and_tie_as_numpy_does(wide, narrow):
    exact = np.arange(1 << 16, dtype=np.uint16).view(narrow).astype(wide)
    ties = exact[:-1] / 2 + exact[1:] / 2
    edges = np.array([65519, 65520, 1e30, 3.4e38, 1e-44], wide)
    near = [np.nextafter(ties, wide(limit)) for limit in (-np.inf, np.inf)]
    check_cast(np.concatenate([exact, ties, edges, *near]), narrow)


@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_every_half_widens_exactly(wide):
    check_cast(np.arange(1 << 16, dtype=np.uint16).view(np.float16), wide)
