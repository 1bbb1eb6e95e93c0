import ml_dtypes
import numpy as np
import pytest

from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import epilogue_fields
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue
from tests.kernel_harness import SIXTEEN_LANES, guarded
from tests.matmul_harness import (
    METHODS,
    PAIRED,
    UNPAIRED,
    activate,
    assert_close,
    exact,
    gemm,
    normal,
)

each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


@pytest.mark.parametrize(
    "cpu",
    [{}, UNPAIRED | {"target": SIXTEEN_LANES}, METHODS["paired"]],
    ids=["host", "sixteen-lanes", "paired"],
)
def test_any_shape_is_right_and_does_not_depend_on_the_threads(cpu):
    random = np.random.default_rng(0)
    for _ in range(120):
        rows = random.choice([0, 1, 2, 3, 7, 13, 25, 34, 50, 97, 331])
        depth = random.choice([0, 1, 5, 24, 128, 255, 272, 528, 1030])
        columns = random.choice([0, 1, 9, 16, 47, 130, 273])
        a, b = normal(rows, depth), normal(depth, columns, seed=1)
        c = gemm(a, b, **cpu)
        assert_close(c, exact(a, b))
        np.testing.assert_array_equal(gemm(a, b, threads=3, **cpu), c)


@each_method
def test_no_blocking_of_rows_or_columns_changes_a_bit(method):
    a, b = normal(141, 1040), normal(1040, 273, seed=1)
    c = gemm(a, b, **method)
    for blocking in ({"rows": 64}, {"rows": 512}, {"columns": 64}, {"rows": 80, "columns": 192}):
        tuning = {"blocking": blocking}
        np.testing.assert_array_equal(gemm(a, b, threads=2, tuning=tuning, **method), c)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize(("rows", "late"), [(1, False), (9, True), (9, False), (99, True)])
def test_the_epilogue_applies(activation, rows, late):
    a, b = normal(rows, 272), normal(272, 259) / 16
    bias, residual = guarded(normal(259)), guarded(normal(rows, 259))
    scale, shift = (1.5, -2.0) if late else (0.0, 0.0)
    epilogue = epilogue_fields(Epilogue(activation, 0.25, 0.5, scale, shift, late), "")
    c = gemm(a, b, epilogue=epilogue | {"bias": bias, "residual": residual, "residual_stride": 259})
    expected = activate(exact(a, b) + bias + (0 if late else residual), activation, 0.25, 0.5)
    assert_close(c, expected * scale + shift + residual if late else expected, 2e-5)


@each_method
def test_nan_and_infinity_stay_in_their_rows(method):
    a, b = normal(100, 256), normal(256, 256)
    a[0, 3], a[17, 200], a[18, 0], a[99, 5] = np.nan, np.inf, -np.inf, np.inf
    c = gemm(a, b, epilogue=epilogue_fields(Epilogue(Activation.RELU), ""), **method)
    assert_close(c, np.maximum(exact(a, b), 0))


def test_weights_that_are_not_finite_stay_in_their_columns():
    a, b = normal(100, 256), normal(256, 256)
    b[4, 7], b[200, 100] = np.inf, np.nan
    assert_close(gemm(a, b), exact(a, b))


@each_method
def test_rows_and_columns_of_any_size_keep_their_own_precision(method):
    row_sizes = np.logspace(-25, 25, 100, dtype=np.float32)[:, None]
    column_sizes = np.logspace(-10, 10, 256, dtype=np.float32)
    a, b = normal(100, 256) * row_sizes, normal(256, 256) * column_sizes
    a[50], b[:, 9] = 0, 0
    c = gemm(a, b, **method)
    assert_close(c / row_sizes / column_sizes, exact(a, b) / row_sizes / column_sizes)
    assert not c[50].any()
    assert not c[:, 9].any()


@each_method
def test_a_huge_feature_with_tiny_weights_costs_no_precision(method):
    a, b = normal(100, 256), normal(256, 256)
    a[:, 5] *= 1e6
    b[5] *= 1e-6
    assert_close(gemm(a, b, **method), exact(a, b))


@each_method
@pytest.mark.parametrize("depth", [256, 4096])
def test_operands_of_one_sign_or_with_outliers_cost_little_precision(depth, method):
    a, b = normal(100, depth), normal(depth, 256)
    spiked, alternating = a.copy(), np.abs(a) * (np.arange(depth) % 2 == 0)
    spiked[:, [0, 8]] = 300  # These two steps make a pair.
    for left in (np.maximum(a, 0), np.ones_like(a), spiked, alternating):
        assert_close(gemm(left, b, **method), exact(left, b), 2e-5)
    assert_close(gemm(a, np.abs(b), **method), exact(a, np.abs(b)), 2e-5)


# Steps 8 apart make a pair, as do those that Strassen's sums of blocks bring 8 apart.
_PAIRS = [[2, 10], [0, 1, 8, 9], [3, 128 + 11]]


@each_method
@pytest.mark.parametrize("steps", _PAIRS, ids=str)
def test_outliers_that_make_a_pair_cost_little_precision(steps, method):
    a, b = normal(64, 8192), normal(8192, 256, seed=1)
    a[:40, steps] += 1000
    b[steps] *= 0.07
    c = gemm(a, b, **method)
    assert_close(c, exact(a, b), 2e-5)
    np.testing.assert_array_equal(gemm(a, b, threads=3, **method), c)


@each_method
@pytest.mark.parametrize("steps", _PAIRS, ids=str)
@pytest.mark.parametrize("apart", [0, SIXTEEN_LANES.panel])
def test_huge_weights_that_make_a_pair_cost_little_precision(steps, apart, method):
    a, b = normal(64, 8192), normal(8192, 256, seed=1)
    a[:, steps] = 0
    for number, step in enumerate(steps):
        b[step, 70 + number % 2 * apart] = 600 + 100 * number
    assert_close(gemm(a, b, **method), exact(a, b), 2e-5)


@each_method
@pytest.mark.parametrize("size", [10, 100, 1e3, 1e4, 1e6])
@pytest.mark.parametrize("outliers", [1, 9, 150])
def test_huge_weights_on_idle_features_cost_little_precision(size, outliers, method):
    a, b = normal(100, 256), normal(256, 256)
    a[:, :outliers] = 0
    b[:outliers, 3] *= size
    assert_close(gemm(a, b, **method), exact(a, b), 2e-5)


@each_method
def test_a_filter_bank_keeps_its_small_results(method):
    spectrum = np.exp(8 * normal(100, 256))
    bank = np.eye(256, dtype=np.float32) + np.eye(256, k=1, dtype=np.float32)
    np.testing.assert_allclose(gemm(spectrum, bank, **method), exact(spectrum, bank), rtol=1e-6)


@each_method
@pytest.mark.parametrize("item_rows", [0, 33])
def test_one_batch_item_never_changes_a_bit_of_another(item_rows, method):
    a, b = normal(4 * 33, 256), normal(256, 256)
    other = a.copy()
    other[:33], other[66:99] = np.nan, normal(33, 256, seed=1)
    first, second = (
        gemm(x, b, item_rows=item_rows, **method).reshape(4, 33, -1) for x in (a, other)
    )
    np.testing.assert_array_equal(first[1::2], second[1::2])


def test_each_method_takes_effect():
    a, b = normal(100, 256), normal(256, 256)
    results = {gemm(a, b, **m | {"target": SIXTEEN_LANES}).tobytes() for m in METHODS.values()}
    assert len(results) == len(METHODS)


def test_plain_arithmetic_gives_the_same_bits_on_any_cpu():
    a, b, plain = normal(100, 256), normal(256, 256), METHODS["plain"] | {"target": SIXTEEN_LANES}
    np.testing.assert_array_equal(gemm(a, b, **plain, **PAIRED), gemm(a, b, **plain, **UNPAIRED))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8])
@pytest.mark.parametrize("shape", [(1, 259, 40), (9, 20, 70), (9, 528, 130), (100, 528, 260)])
def test_narrow_weights_are_widened_exactly(dtype, shape):
    rows, depth, columns = shape
    a, b, scales = normal(rows, depth), (normal(depth, columns) * 20).astype(dtype), normal(columns)
    assert_close(gemm(a, b, scales=scales), exact(a, b) * scales)
