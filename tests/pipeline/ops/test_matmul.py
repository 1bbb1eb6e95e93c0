import numpy as np

from tests.contrib_harness import codes
from tests.ops_harness import check_sizes, model_of
from tests.support import check, kernels, normal


def test_matmul_broadcasts_vectors_and_batches_at_any_size():
    model = model_of(
        "float[n,1,m,12] a, float[3,12,k] b, float[12] v, float[2,1,2,1,1,m,12] deep, "
        "float[n,2,12] short, float[12,k] matrix",
        """batched = MatMul(a, b)
        by_vector = MatMul(a, v)
        of_vector = MatMul(v, b)
        dot = MatMul(v, v)
        five_batch_axes = MatMul(deep, b)
        packed = MatMul(a, w)
        stacked = MatMul(short, matrix)
        vector_packed = MatMul(v, w)
        constant_on_the_left = MatMul(u, b)
        constant_batch = MatMul(a, stack)""",
        w=normal(12, 17),
        u=normal(7, 12),
        stack=normal(3, 12, 5),
    )
    gear = check_sizes(model, {"n": 2, "m": 7, "k": 19}, {"n": 1, "m": 1, "k": 1})
    assert {"gemm", "matmul"} <= set(kernels(gear))


def test_gemm_transposes_scales_and_adds_with_or_without_its_rule():
    model = model_of(
        "float[6,12] a, float[12,6] at, float[12,9] b, float[6,9] c, float[6,1] column",
        """run_time = Gemm<alpha = 0.5, beta = -2.0, transA = 1>(at, b, c)
        left_transposed = Gemm<transA = 1>(at, w)
        residual = Gemm<transB = 1>(a, wt, c)
        scaled_residual = Gemm<beta = 3.0>(a, w, c)
        by_row = Gemm(a, w, column)
        one_number = Gemm<alpha = 2.0, beta = 3.0>(a, w, [1.5])
        ignored = Gemm<beta = 0.0>(a, w, c)""",
        w=normal(12, 9),
        wt=normal(9, 12),
    )
    check(model)
    check(model, options={"fusions": {"all": False}})


def test_other_types_multiply_too():
    model = model_of(
        "double[5,12] d, int64[5,12] i, float16[5,12] h",
        "doubles = MatMul(d, dw)\nintegers = MatMul(i, iw)\nhalves = MatMul(h, hw)",
        dw=normal(12, 9, dtype=np.float64),
        iw=np.arange(108).reshape(12, 9) << 40,
        hw=normal(12, 9, dtype=np.float16),
    )
    check(model, tolerance=1e-3)


def test_integer_products_take_constant_or_run_time_weights():
    model = model_of(
        "uint8[2,5,12] a, uint8[12,9] b, uint8 zero",
        """constant = MatMulInteger(a, w, zero, w_zeros)
        run_time = MatMulInteger(a, b, zero)
        requantized = QLinearMatMul(a, scale, zero, w, scales, w_zeros, scale, zero)""",
        w=np.arange(108, dtype=np.uint8).reshape(12, 9),
        w_zeros=np.arange(40, 49, dtype=np.uint8),
        scale=np.float32(0.1),
        scales=abs(normal(9)) / 10,
    )
    assert kernels(check(model)).count("integer_gemm") == 2


def test_long_products_of_two_inputs_bytes_are_exact():
    model = model_of("uint8[2,3,k] a, uint8[k,9] b", "y = MatMulInteger(a, b, z)", z=np.uint8(1))
    sizes = [1, 258, 259, 2001]
    feeds = [{"a": codes(np.uint8, 2, 3, k) | 224, "b": codes(np.uint8, k, 9) | 224} for k in sizes]
    assert "matmul" in kernels(check(model, *feeds))
