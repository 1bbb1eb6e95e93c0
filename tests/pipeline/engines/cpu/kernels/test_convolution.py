import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.pipeline.engines.cpu.kernels.winograd.forms import Extent, Form, rate_forms
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue
from tests.convolution_harness import Axis, Call, Problem
from tests.kernel_harness import SIXTEEN_LANES, TARGET

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
on_each_target = pytest.mark.parametrize("target", [TARGET, SIXTEEN_LANES], ids=["own", "sixteen"])
RELU = Epilogue(Activation.RELU)
EPILOGUES = [
    Epilogue(),
    RELU,
    Epilogue(Activation.RELU, residual_is_late=True),
    Epilogue(Activation.CLIP, alpha=-0.5, beta=1.0),
    Epilogue(Activation.TANH),
]
SAME = Axis(14, taps=3, before=1, after=1)
F4, F2 = Form(6, 4, 1), Form(4, 2, 1)


def axes(longest, taps, stride):
    size, pad = st.sampled_from(range(longest, -1, -1)), st.integers(0, 4)
    dilation = st.sampled_from([1, 1, 2, 3])
    return st.builds(Axis, size, st.integers(1, taps), st.integers(1, stride), dilation, pad, pad)


def windows(stride, most_axes):
    ranks = [
        st.tuples(axes(300, 11, stride)),
        st.tuples(axes(20, 5, stride), axes(30, 5, stride)),
        st.tuples(*[axes(7, 3, stride)] * 3),
    ]
    return st.one_of(ranks[:most_axes])


def problems(axes, channels, filters, groups):
    return st.builds(
        Problem,
        *[axes, channels, filters, groups],
        images=st.sampled_from([1, 1, 2, 3, 0]),
        epilogue=st.sampled_from(EPILOGUES),
        has_bias=st.booleans(),
        has_residual=st.booleans(),
        gap=st.sampled_from([0, 5]),
    )


def check(call, problem, tolerance):
    result = call.run()
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(result, problem.expected(), rtol=0, atol=tolerance)
    for threads in (2, 5):
        np.testing.assert_array_equal(call.run(threads), result)


@on_each_target
@seeded
@given(
    problems(windows(3, 3), st.integers(1, 20), st.integers(1, 70), st.sampled_from([1, 1, 2, 3])),
    st.booleans(),
)
def test_direct_convolution_of_any_geometry(target, problem, front):
    check(Call("convolution", problem, target=target, front=front), problem, 1e-5)


@on_each_target
@seeded
@given(problems(windows(3, 3), st.just(1), st.just(1), st.integers(1, 70)), st.booleans())
def test_depthwise_convolution_of_any_geometry(target, problem, front):
    check(Call("depthwise", problem, target=target, front=front), problem, 1e-5)


@on_each_target
@seeded
@given(problems(windows(2, 2), st.integers(1, 80), st.integers(1, 140), st.just(1)), st.data())
def test_every_winograd_form_agrees_with_plain_arithmetic(target, problem, data):
    height, width = (
        list(Extent(a.outputs, a.taps, a.stride, a.dilation).forms()) for a in problem.axes[1:]
    )
    pairs = [(a, b) for a in height for b in width]
    forms, front = data.draw(st.sampled_from(pairs)), data.draw(st.booleans())
    check(
        Call("winograd", problem, forms, target, front),
        problem,
        5e-5 if forms[0].points * forms[1].points <= 36 else 2e-4,
    )


@pytest.mark.parametrize("kernel", ["convolution", "winograd"])
def test_threads_that_split_the_filters_give_the_same_result(kernel):
    problem = Problem((Axis(7, 3, before=1, after=1),) * 2, 256, 330, has_bias=True)
    check(Call(kernel, problem, (F2, F2)), problem, 2e-5)


@pytest.mark.parametrize("kernel", ["convolution", "depthwise", "winograd"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(kernel, value):
    sizes = (1, 1, 16) if kernel == "depthwise" else (16, 16, 1)
    problem = Problem((SAME, SAME), *sizes, images=3, epilogue=RELU, has_residual=True)
    clean = Call(kernel, problem, (F4, F4)).run()
    problem.input[1, 0, 5, 7, 3] = value
    call = Call(kernel, problem, (F4, F4))
    check(call, problem, 5e-5)
    np.testing.assert_array_equal(call.run()[::2], clean[::2])


def test_winograd_survives_an_overflow_in_its_transforms():
    problem = Problem((SAME, SAME), 8, 8)
    problem.input *= 5e37
    problem.weights *= 1e-3
    check(Call("winograd", problem, (F4, F4)), problem, 1e30)


@pytest.mark.parametrize(("side", "channels", "filters"), [(7, 128, 70), (5, 120, 9), (8, 64, 32)])
def test_an_image_of_four_patches_gets_the_bits_that_it_gets_in_a_batch(side, channels, filters):
    axes = (Axis(side, 3, before=1, after=1),) * 2
    problem = Problem(axes, channels, filters, images=3, has_bias=True)
    in_batch = Call("winograd", problem, (F4, F4)).run()
    problem.images, problem.input, problem.shape = 1, problem.input[:1], (1, *problem.shape[1:])
    alone = Call("winograd", problem, (F4, F4)).run(2)
    np.testing.assert_allclose(alone, problem.expected(), atol=2e-5)
    np.testing.assert_array_equal(alone, in_batch[:1])


def test_winograd_takes_any_number_of_images():
    problem = Problem((Axis(5, 3),), 8, 8, images=600, has_residual=True)
    problem.input[555, 0, 0, 0, 0] = np.nan
    check(Call("winograd", problem, (Form(1, 1, 1), F4)), problem, 1e-5)


@pytest.mark.parametrize(
    ("images", "side", "channels", "form"), [(1, 56, 64, F4), (1, 7, 512, F4), (32, 2, 512, F2)]
)
def test_the_cost_model_fits_the_form_to_the_image(images, side, channels, form):
    extent = Extent(side, taps=3, dilation=1)
    costs = rate_forms(images, extent, extent, channels, channels, lanes=8)
    assert min(costs, key=costs.get) == (form, form) and costs[form, form] < 1


@pytest.mark.parametrize(("side", "taps", "channels"), [(224, 3, 3), (56, 1, 64), (2, 3, 512)])
def test_the_cost_model_declines_where_transforms_cannot_pay(side, taps, channels):
    extent = Extent(side, taps, dilation=1)
    assert min(rate_forms(1, extent, extent, channels, 64, lanes=8).values()) >= 1
