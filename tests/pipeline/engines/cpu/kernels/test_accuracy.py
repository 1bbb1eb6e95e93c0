"""Every method keeps each result within fp32's rounding of its own terms, on hostile data."""

import numpy as np
import pytest

from graphkiln.pipeline.engines.cpu.kernels.winograd.forms import Form
from graphkiln.pipeline.engines.cpu.targets import find_target
from tests import hostile
from tests.amx_harness import TILE_MODEL, needs_x86
from tests.convolution_harness import Axis, Call, Problem
from tests.kernel_harness import SIXTEEN_LANES, TARGET
from tests.matmul_harness import METHODS, exact, gemm, normal

BOUND = 2e-5
X86 = [find_target(f"x86-64-v{level}") for level in (2, 3, 4)]
TARGETS = {target.name: target for target in [*X86, TARGET] if target.runs_here}
TARGETS.setdefault("x86-64-v4", SIXTEEN_LANES)

SAME, AS_IT_IS = Axis(18, 3, before=1, after=1), Form(1, 1, 1)
STEM = Axis(36, 7, stride=2, before=3, after=3)
CONVOLUTIONS = {  # The axes, the form of each, and the channels.
    "3x3": ((SAME, SAME), [Form(6, 4, 1)] * 2, 16),
    "3x3-small": ((Axis(9, 3),) * 2, [Form(4, 2, 1)] * 2, 40),
    "7x7-strided": ((STEM, STEM), [Form(6, 5, 4), Form(8, 5, 2)], 3),
    "3-dilated": ((Axis(150, 3, dilation=2),), [AS_IT_IS, Form(8, 6, 1)], 16),
    "7": ((Axis(150, 7, before=6),), [AS_IT_IS, Form(8, 5, 2)], 8),
}

each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
each_convolution = pytest.mark.parametrize("kind", CONVOLUTIONS)
each_product = pytest.mark.parametrize(
    "method",
    [
        pytest.param(options | {"target": target}, id=f"{name}-{label}")
        for name, options in METHODS.items()
        for label, target in TARGETS.items()
        if name != "paired" or target.may_have("spare_adders")
    ]
    + [
        pytest.param({"target": target, "split_parts": 3}, id=f"split-{label}", marks=needs_x86)
        for label, target in {"model": TILE_MODEL, "x86-64-v4": SIXTEEN_LANES}.items()
    ],
)


def convolution(kind, random, inputs, weights):
    axes, forms, channels = CONVOLUTIONS[kind]
    problem = Problem(axes, channels, 24, images=2)
    problem.input = inputs(random, *problem.input.shape)
    problem.weights = np.moveaxis(weights(random, 24, *problem.weights.shape[2:], channels), -1, 1)
    return problem, forms


def gaussian(random, *shape):
    return random.standard_normal(shape, np.float32)


@each_product
def test_a_product_errs_only_by_its_own_terms(method):
    for seed in range(80):
        random, (depth, columns) = np.random.default_rng(seed), [(128, 512), (768, 128)][seed % 2]
        a, b = hostile.inputs(random, 64, depth), hostile.weights(random, columns, depth).T
        error = hostile.worst_error(gemm(a, b, **method), exact(a, b), exact(abs(a), abs(b)))
        assert error <= BOUND, seed


@each_product
def test_a_product_of_small_integers_is_exact(method):
    for random in map(np.random.default_rng, range(8)):
        a, b = hostile.integers(random, 64, 256), hostile.integers(random, 256, 256)
        a[::3] *= 61
        b[:, :250] = gaussian(random, 256, 250)
        np.testing.assert_array_equal(gemm(a, b, **method)[:, 250:], exact(a, b)[:, 250:])


@each_product
def test_equal_rows_and_equal_columns_give_equal_results(method):
    a, b = normal(256, 256), normal(256, 256, seed=1)
    a[[7, 100, 201]] = a[0]
    c = gemm(a, b, **method)
    assert (c[[7, 100, 201]] == c[0]).all()
    b[:, 250] = b[:, 3]
    c = gemm(a, b, **method)
    np.testing.assert_array_equal(c[:, 250], c[:, 3])


@each_target
@each_convolution
def test_a_convolution_errs_only_by_its_own_terms(kind, target):
    for seed in range(40):
        random = np.random.default_rng(seed)
        problem, forms = convolution(kind, random, hostile.inputs, hostile.weights)
        results = [Call(k, problem, forms, target).run(2) for k in ("convolution", "winograd")]
        wanted = problem.expected()
        problem.input, problem.weights = abs(problem.input), abs(problem.weights)
        assert hostile.worst_error(np.array(results), wanted, problem.expected()) <= BOUND, seed


@each_target
@each_convolution
def test_a_convolution_of_small_integers_is_exact(kind, target):
    for random in map(np.random.default_rng, range(4)):
        problem, forms = convolution(kind, random, hostile.integers, hostile.integers)
        result = Call("winograd", problem, forms, target).run()
        np.testing.assert_array_equal(result, problem.expected())


@each_target
@each_convolution
def test_a_plateau_gives_equal_results(kind, target):
    problem, forms = convolution(kind, np.random.default_rng(0), gaussian, gaussian)
    problem.input[..., 3:, :] = problem.input[..., 3:4, :]
    result = Call("winograd", problem, forms, target).run(2)[..., 9 if kind == "7" else 4 : -2, :]
    assert (result == result[..., :1, :]).all()


@each_convolution
def test_the_guard_leaves_noise_to_winograd(kind):
    problem, forms = convolution(kind, np.random.default_rng(0), gaussian, gaussian)
    call = Call("winograd", problem, forms)
    guarded = call.run()
    call.arguments.least_support = np.inf
    assert (call.run() != guarded).any(axis=-1).mean() > 0.9
