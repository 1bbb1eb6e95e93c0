"""Subnormals give their exact results, and never reach a multiplier, where Intel is slow."""

from contextlib import contextmanager

import numpy as np
import pytest

from graphkiln.pipeline.engines.cpu.kernels.winograd.forms import Form
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue
from tests import convolution_harness, matmul_harness, support
from tests.convolution_harness import Axis, Call, Problem, chained
from tests.kernel_harness import TARGET, build, context, guarded
from tests.matmul_harness import call, exact, gemm, normal, strides
from tests.ops_harness import model_of

SAME = Axis(12, 3, before=1, after=1)
# Factors for the two operands. The last overflows once it is lifted.
SIZES = [(1e30, 1e-40), (1e-40, 1e30), (1, 1e-41), (1e-41, 1), (1e-39, 1e-39), (1e38 / 64, 1e-40)]
FLAG_SOURCE = """
#include "float_mode.h"
#define DENORMAL_OPERAND 2
int take_denormal_flag(void) {
    uint64_t mode = get_float_mode();
    set_float_mode(mode & ~DENORMAL_OPERAND);
    return !!(mode & DENORMAL_OPERAND);
}"""


@pytest.fixture
def met_subnormals(monkeypatch):
    """For each call of a kernel on one thread, whether any arithmetic had a subnormal operand."""
    if TARGET.architecture != "x86_64":
        pytest.skip("Only x86 has the flag, and the cost.")
    flags, take = [], build(source=FLAG_SOURCE).take_denormal_flag

    @contextmanager
    def watched(threads):
        with context(threads) as opened:
            take()
            yield opened
            flags.append(bool(take()))

    for harness in (matmul_harness, convolution_harness):
        monkeypatch.setattr(harness, "context", watched)
    return flags


def scaled(x, factor):
    return (x.astype(float) * factor).astype(np.float32)


def assert_within_rounding(result, wanted, terms):
    assert (abs(result - wanted) <= 2e-5 * terms + 2.0**-149).all()


def matmul(a, b, **options):
    c = guarded(np.full((len(a), b.shape[1]), np.nan, np.float32))
    fields = {"rows": len(a), "depth": len(b), "columns": c.shape[1], "c_stride": c.shape[1]}
    fields |= {"a": guarded(a), "a_row_stride": len(b), "a_step_stride": 1, "c": c}
    fields |= {"b": guarded(b.T), "b_step_stride": 1, "b_column_stride": len(b)}
    call("matmul", fields, **options)
    return c


def attention(q, k, v):
    arrays = {"query": q, "key": k, "value": v, "output": np.full_like(q, np.nan)}
    arrays = {name: guarded(x)[None, None] for name, x in arrays.items()}
    fields = {"batches": 1, "heads": 1, "queries": len(q), "keys": len(k), "scale": 1.0}
    fields |= {f"{name}_strides": strides(x) for name, x in arrays.items()}
    call("attention", fields | arrays | dict.fromkeys(["depth", "value_depth"], q.shape[1]))
    return arrays["output"][0, 0]


def convolution(kernel, sizes=(1, 1), **options):
    channels = (1, 1, 20) if kernel == "depthwise" else (20, 24, 1)
    problem = Problem((SAME, SAME), *channels, images=2, gap=3, **options)
    problem.input, problem.weights = map(scaled, (problem.input, problem.weights), sizes)
    return problem


def convolve(kernel, problem, threads=1):
    return Call(kernel, problem, [Form(6, 4, 1)] * 2).run(threads)


@pytest.mark.parametrize("product", [gemm, matmul])
@pytest.mark.parametrize("rows", [1, 9, 64])
def test_a_product_of_subnormals_is_right(product, rows):
    for sizes in SIZES:
        a, b = map(scaled, (normal(rows, 256), normal(256, 261)), sizes)
        result = product(a, b, threads=2)
        assert_within_rounding(result, exact(a, b), exact(abs(a), abs(b)))


@pytest.mark.parametrize("kernel", ["convolution", "depthwise", "winograd"])
def test_a_convolution_of_subnormals_is_right(kernel):
    for sizes in SIZES:
        problem = convolution(kernel, sizes, has_bias=True, epilogue=Epilogue(Activation.RELU))
        problem.bias = scaled(problem.bias, np.prod(sizes))
        result, wanted = convolve(kernel, problem, threads=2), problem.expected()
        for name in ("input", "weights", "bias"):
            setattr(problem, name, abs(getattr(problem, name)))
        assert_within_rounding(result, wanted, problem.expected())


def test_lifting_changes_no_bit_of_an_ordinary_result():
    problem = convolution("convolution", has_bias=True, has_residual=True)
    problem.input[..., 5] = 0
    ordinary = convolve("convolution", problem)
    problem.input[..., 5] = 1e-40
    np.testing.assert_array_equal(convolve("convolution", problem), ordinary)


@pytest.mark.parametrize("product", [gemm, matmul])
@pytest.mark.parametrize("rows", [1, 9, 64])
def test_no_product_meets_a_subnormal(product, rows, met_subnormals):
    a, b = normal(rows, 256), normal(256, 261)
    a[:, 7] = b[100, :] = 1e-40
    result = product(a, b)
    assert_within_rounding(result, exact(a, b), exact(abs(a), abs(b)))
    assert met_subnormals == [False]


@pytest.mark.parametrize("kernel", ["convolution", "depthwise", "winograd"])
@pytest.mark.parametrize("operand", ["input", "weights", "bias"])
def test_no_convolution_meets_a_subnormal(kernel, operand, met_subnormals):
    problem = convolution(kernel, has_bias=True)
    getattr(problem, operand)[..., 1] = 1e-40
    np.testing.assert_allclose(convolve(kernel, problem), problem.expected(), atol=2e-5)
    assert met_subnormals == [False]


def test_no_chain_meets_a_subnormal(met_subnormals):
    first, second = convolution("depthwise"), Problem((Axis(12),) * 2, 20, 20, images=2)
    first.weights[3] = 1e-40
    second.input = first.expected()
    calls = [Call("depthwise", first), Call("convolution", second)]
    np.testing.assert_allclose(chained(calls, [0, 0]).run(), second.expected(), atol=2e-5)
    assert met_subnormals == [False]
    result = chained([calls[0], Call("convolution", second)], [0, 1])
    np.testing.assert_allclose(result.run(2), second.expected() + second.input, atol=2e-5)


@pytest.mark.parametrize("sizes", [(4, 4, 1e-3), (1e-39, 1e25, 1), (1, 1, 1e-40)])
def test_attention_is_right_and_meets_no_subnormal(sizes, met_subnormals):
    q, k, v = (scaled(normal(70, 16, seed=n), size) for n, size in enumerate(sizes))
    result, scores = attention(q, k, v), exact(q, k.T)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    assert_within_rounding(result, weights @ v, weights @ abs(v))
    assert met_subnormals == [False]


def test_a_model_scales_its_subnormal_results_up_again():
    body = "tiny = Conv <pads = [1, 1, 1, 1]> (x, w)\nr = Relu(tiny)\ny = Conv(r, huge)"
    w, huge = scaled(normal(8, 3, 3, 3), 1e-39), scaled(normal(8, 8, 1, 1), 1e37)
    model = model_of("float[1, 3, 9, 9] x", body, w=w, huge=huge)
    feeds = support.random_feeds(model)
    with support.build(model) as built:
        support.assert_same(built.run(feeds), support.reference(model, feeds))
