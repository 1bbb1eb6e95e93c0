"""Floats on the tile unit: on its model everywhere, and on the unit itself where there is one."""

from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

from graphkiln.pipeline.engines.cpu.kernels.winograd.forms import Form
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue
from graphkiln.runtime.cpu import cpu_features
from tests import hostile
from tests.amx_harness import TILE_MODEL, model_variable, needs_x86
from tests.convolution_harness import Axis, Call, Problem
from tests.kernel_harness import SIXTEEN_LANES, build, guarded
from tests.matmul_harness import activate, assert_close, exact, gemm, normal
from tests.pipeline.engines.cpu.kernels.test_accuracy import BOUND
from tests.pipeline.engines.cpu.kernels.test_attention import LOWEST, attend, operands

pytestmark = needs_x86

UNITS = {"model": TILE_MODEL} | ({"real": SIXTEEN_LANES} if "amx_tile" in cpu_features() else {})
SAME = Axis(11, 3, before=1, after=1)


@pytest.fixture(params=UNITS.values(), ids=UNITS)
def six(request):
    return {"target": request.param, "split_parts": 3}


@contextmanager
def on_tiles(kernel, method, *, expected=True):
    """On the model, check that the kernel takes the tiles."""
    library = build(kernel, target=TILE_MODEL)
    library.kiln_amx_usable()
    before = (products := model_variable(library, "products")).value
    yield
    assert method["target"] is not TILE_MODEL or (products.value > before) == expected


def multiply(a, b, method, **more):
    with on_tiles("gemm", method):
        return gemm(a, b, plain_arithmetic=True, **method | more)


def convolve(problem, method, threads=1):
    call = Call("convolution", problem, target=method["target"])
    call.arguments.split_parts = method["split_parts"]
    with on_tiles("convolution", method):
        return call.run(threads)


@pytest.mark.parametrize("shape", [(61, 255, 190), (315, 190, 221), (90, 1601, 160)])
@pytest.mark.parametrize("activation", [Activation.RELU, Activation.TANH])
def test_any_shape_and_epilogue_is_right_with_any_threads(six, shape, activation):
    rows, depth, columns = shape
    a, b, scales = normal(rows, depth), normal(depth, columns), normal(columns, seed=1) / 30
    bias, residual = guarded(normal(columns)), guarded(normal(rows, columns))
    epilogue = {"bias": bias, "residual": residual, "residual_stride": columns}
    given = {"epilogue": epilogue | {"activation": int(activation)}, "scales": scales}
    first, *others = (multiply(a, b, six, threads=n, **given) for n in (1, 2, 5))
    assert_close(first, activate(exact(a, b) * scales + bias + residual, activation))
    assert all((other == first).all() for other in others)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int8])
def test_it_reads_narrow_weights_and_those_packed_for_strassen(six, dtype):
    a, b = normal(64, 800), (normal(800, 160) * 20).astype(dtype)
    with on_tiles("gemm", six):
        assert_close(gemm(a, b, **six), exact(a, b), 2e-6)


@pytest.mark.parametrize(("parts", "least", "most"), [(3, 0, 6e-7), (2, 1e-6, 8e-6)])
def test_six_products_round_as_fp32_does_and_three_ten_times_more(six, parts, least, most):
    a, b = normal(64, 1024), normal(1024, 128)
    error = abs(multiply(a, b, six, split_parts=parts) - exact(a, b)).max()
    assert least < error / abs(exact(a, b)).max() < most


@pytest.mark.parametrize("parts", [2, 3])
def test_infinity_and_nan_come_out_as_in_plain_arithmetic(six, parts):
    a, b = normal(64, 900), normal(900, 128) / 8
    a[:4, 5], b[5, 7] = [np.inf, -np.inf, np.nan, np.finfo(np.float32).max], 0
    a.view(np.uint32)[4:6, 800] = 0xFFFF_FFFF, 0x7F80_0001  # NaNs that rounding or cutting hides.
    b[850, 40:42] = np.inf, np.nan
    c = multiply(a, b, six, split_parts=parts)
    with np.errstate(invalid="ignore"):
        for row, wanted in zip(c, exact(a, b), strict=True):
            assert_close(row, wanted, 2e-5)


def test_tiny_values_count_and_touch_no_other_result(six):
    a, b = normal(96, 256), normal(256, 128)
    ordinary = multiply(a, b, six)
    a[:6] *= np.float32([1e-42, 1e-38, 1e-33, 1e-25, 1e-19, 0])[:, None]
    b[:, :5] *= np.float32([1e-26, 1e-22, 1e-19, 1e-10, 1e30])
    c = multiply(a, b, six)
    gradual = 256 * 2.0**-150  # Each term may round to a subnormal.
    assert (abs(c - exact(a, b)) <= 1e-6 * exact(abs(a), abs(b)) + gradual).all()
    np.testing.assert_array_equal(c[6:, 5:], ordinary[6:, 5:])
    np.testing.assert_array_equal(multiply(a, b, six, threads=4), c)


@pytest.mark.parametrize("shape", [(32, 768, 256), (200, 32, 256), (200, 256, 32), (65, 40, 70)])
def test_thin_products_stay_with_the_vectors(shape):
    method = {"target": TILE_MODEL, "split_parts": 3}
    with on_tiles("gemm", method, expected=False):
        gemm(normal(*shape[:2]), normal(*shape[1:]), **method)


@pytest.mark.parametrize(
    ("axes", "channels"),
    [
        ((SAME, SAME), 100),
        ((Axis(20, 5, stride=2, before=3), Axis(15, 2, dilation=3, after=2)), 21),
        ((Axis(4, 2, before=1), Axis(5, 3, after=1), Axis(5, 2)), 32),
        ((Axis(190, 1, stride=3),), 290),
    ],
)
def test_any_window_is_right_with_any_threads(six, axes, channels):
    more = {"images": 2, "gap": 3, "has_bias": True, "has_residual": True}
    problem = Problem(axes, channels, 253, epilogue=Epilogue(Activation.RELU), **more)
    problem.input[0, 0, 0, 0, 0] = np.inf
    result = convolve(problem, six)
    with np.errstate(invalid="ignore"):
        assert_close(result, problem.expected())
    np.testing.assert_array_equal(convolve(problem, six, 3), result)


def test_a_convolution_errs_only_by_its_own_terms(six):
    for random in map(np.random.default_rng, range(20)):
        problem = Problem((SAME, SAME), 24, 192)
        problem.input = hostile.inputs(random, *problem.input.shape)
        problem.weights = np.moveaxis(hostile.weights(random, 192, 1, 3, 3, 24), -1, 1)
        result, wanted = convolve(problem, six), problem.expected()
        problem.input, problem.weights = abs(problem.input), abs(problem.weights)
        assert hostile.worst_error(result, wanted, problem.expected()) <= BOUND


@pytest.mark.parametrize("cost", [0.45, 0.85])
def test_winograd_gives_way_only_where_it_costs_more(cost):
    problem = Problem((SAME, SAME), 32, 192)
    call = Call("winograd", problem, [Form(6, 4, 1)] * 2, TILE_MODEL)
    call.arguments.split_parts, call.arguments.winograd_cost = 3, cost
    with on_tiles("winograd", {"target": TILE_MODEL}, expected=cost > 0.5):
        assert_close(call.run(), problem.expected())


def attend_on_tiles(method, *arrays, **options):
    with on_tiles("attention", method):
        return attend(*arrays, **method | options)


@pytest.mark.parametrize("sizes", [(500, 254, 64, 64), (410, 283, 125, 95)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_is_right_with_any_threads(six, sizes, is_causal):
    masks = {"keep": np.tri(*sizes[:2], k=-3, dtype=bool), "fill": LOWEST} if is_causal else {}
    arrays = [x[:1] for x in operands(*sizes, shared=1)]
    first, second = (attend_on_tiles(six, *arrays, threads=n, **masks) for n in (1, 3))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e36])
def test_attention_passes_on_unusual_values(six, operand, value):
    arrays = [x[:1, :1] for x in operands(512, 256, 64, 64)]
    arrays[operand][0, 0, 140, 3] = value
    attend_on_tiles(six, *arrays, bias=np.where(np.tri(512, 256), 0, -2e30).astype(np.float32))


def test_attention_keeps_tiny_values_and_tiny_weights(six):
    q, k, v = (x[:1, :1] for x in operands(512, 256, 64, 64))
    v[..., :2] = 0
    v[0, 0, 5, 0], v[0, 0, 200, 1] = 1, 1e-35
    bias = np.where(np.arange(256) == 5, -78, 0).astype(np.float32)
    result = attend_on_tiles(six, q * 0, k, v, bias=bias)[0, 0, :, :2] * 255
    np.testing.assert_allclose(result, [[np.exp(-78), 1e-35]] * 512, rtol=2e-5)
