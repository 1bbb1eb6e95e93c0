import numpy as np
import pytest

import graphkiln
from tests import support
from tests.ops_harness import assert_fails, check_sizes, lines, model_of
from tests.support import kernels, normal


def weights(*shape, dtype=np.float32):
    return (normal(*shape) / np.sqrt(np.prod(shape[1:]))).astype(dtype)


def test_every_attribute_of_conv_at_free_sizes():
    cases = [
        ("pads=[1, 0, 2, 3]", "w, b"),
        ("strides=[2, 3], dilations=[2, 1], pads=[1, 1, 1, 1]", "w"),
        ('auto_pad="SAME_UPPER", strides=[2, 2]', "w, b"),
        ('auto_pad="SAME_LOWER", strides=[3, 1]', "w"),
        ('auto_pad="VALID", kernel_shape=[3, 2]', "w"),
        ("group=3, pads=[1, 1, 1, 1]", "grouped, b"),
        ("group=6, strides=[2, 2]", "doubled, b"),
        ("group=6, pads=[2, 2, 2, 2]", "depthwise"),
        ("strides=[2, 2]", "point, b"),
        ("pads=[1, 0, 0, 1]", "point"),
        ("group=1", "point, b"),
    ]
    model = model_of(
        "float[n,6,h,v] x",
        lines("Conv<{}>(x, {})", cases),
        w=weights(12, 6, 3, 2),
        grouped=weights(12, 2, 3, 3),
        doubled=weights(12, 1, 3, 3),
        depthwise=weights(6, 1, 5, 5),
        point=weights(12, 6, 1, 1),
        b=normal(12),
    )
    gear = check_sizes(model, {"n": 2, "h": 11, "v": 14}, {"n": 1, "h": 5, "v": 3})
    assert {"convolution", "depthwise"} <= set(kernels(gear))


def test_every_attribute_of_conv_transpose_at_free_sizes():
    cases = [
        ("strides=[2, 2], pads=[1, 0, 1, 1]", "even, b"),
        ("strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 1]", "odd, b"),
        ("strides=[1, 1], dilations=[2, 1], pads=[3, 0, 0, 1]", "odd"),
        ("strides=[2, 4], dilations=[3, 1]", "odd, b"),
        ('strides=[2, 2], auto_pad="SAME_UPPER"', "odd"),
        ('strides=[2, 1], auto_pad="SAME_LOWER"', "odd"),
        ("strides=[2, 2], group=2", "grouped, b"),
        ("strides=[2, 2], group=4, pads=[3, 1, 0, 1]", "depthwise"),
    ]
    model = model_of(
        "float[n,4,h,v] x",
        lines("ConvTranspose<{}>(x, {})", cases),
        even=weights(4, 6, 4, 2),
        odd=weights(4, 6, 3, 3),
        grouped=weights(4, 3, 3, 2),
        depthwise=weights(4, 1, 4, 4),
        b=normal(6),
    )
    check_sizes(model, {"n": 2, "h": 5, "v": 7}, {"n": 1, "h": 2, "v": 2})


def test_conv_transpose_takes_its_padding_from_output_shape():
    body = lines("ConvTranspose<strides=[3, 2], output_shape={}>(x, w)", ["[10, 8]", "[8, 6]"])
    support.check(model_of("float[1,2,3,3] x", body, w=weights(2, 3, 3, 3)))


@pytest.mark.parametrize("sizes", [(40,), (4, 5, 6)], ids=["1-D", "3-D"])
def test_other_ranks(sizes):
    ones, twos = [1] * len(sizes), [2] * len(sizes)
    body = f"""
        a = Conv<pads={ones * 2}>(x, w)
        b = Conv<group=8, dilations={twos}, pads={twos * 2}>(x, depthwise)
        c = ConvTranspose<strides={twos}>(x, w)
    """
    taps = [3] * len(sizes)
    constants = {"w": weights(8, 8, *taps), "depthwise": weights(8, 1, *taps)}
    support.check(model_of(f"float{[2, 8, *sizes]} x", body, **constants))


def test_weights_that_arrive_at_run_time():
    body = """
        a = Conv<pads=[1, 1, 1, 1]>(x, w, b)
        c = Conv<group=20>(x, depthwise, b)
        d = ConvTranspose<strides=[2, 2]>(x, w)
        e = Conv(x, point)
        f = Conv(x, free)
    """
    inputs = """float[1,20,9,9] x, float[20,20,3,3] w, float[20] b, float[20,1,3,3] depthwise,
        float[5,20,1,1] point, float[m,20,k,2] free"""
    gear = check_sizes(model_of(inputs, body), {"m": 3, "k": 4})
    assert "depthwise" in kernels(gear)


def test_very_few_filters_multiply_first_and_then_add_up_the_taps():
    body = "c = Conv<pads=[1, 2, 0, 1], dilations=[1, 2]>(x, w, b) \n y = Relu(c)"
    model = model_of("float[n,16,h,9] x", body, w=weights(2, 16, 3, 3), b=normal(2))
    assert "gemm" in kernels(check_sizes(model, {"n": 2, "h": 7}))


def test_half_precision_sums_in_float32():
    body = "a = Conv<pads=[1, 1, 1, 1]>(x, w, b) \n c = Conv(x, point)"
    half = np.float16
    constants = {"w": weights(8, 8, 3, 3, dtype=half), "point": weights(8, 8, 1, 1, dtype=half)}
    model = model_of("float16[1,8,6,6] x", body, b=normal(8, dtype=half), **constants)
    support.check(model, tolerance=1e-3)


def test_double_precision_runs_as_loops():
    x, w = normal(1, 1, 9, dtype=np.float64), normal(1, 1, 3, dtype=np.float64)
    body = "a = Conv<pads=[1, 1]>(x, w) \n b = ConvTranspose<strides=[2]>(x, w)"
    with support.build(model_of("double[1,1,9] x", body, w=w)) as compiled:
        a, b = compiled.run({"x": x}).values()
    spread = np.kron(x.ravel(), [1, 0])[:-1]
    np.testing.assert_allclose(a.ravel(), np.correlate(x.ravel(), w.ravel(), "same"), 1e-12)
    np.testing.assert_allclose(b.ravel(), np.convolve(spread, w.ravel()), 1e-12)


@pytest.mark.parametrize(("plain", "kernel"), [(False, "winograd"), (True, "convolution")])
def test_plain_arithmetic_turns_winograd_off(plain, kernel):
    model = model_of("float[n,48,16,16] x", "y = Conv(x, w)", w=weights(48, 48, 3, 3))
    gear = check_sizes(model, {"n": 2}, {"n": 0}, options={"plain_arithmetic": plain})
    assert kernel in kernels(gear)


def test_a_convolution_of_constants_is_folded():
    body = "c = Conv(image, w) \n y = Add(x, c)"
    model = model_of("float[1,2,2,2] x", body, image=normal(1, 2, 4, 4), w=weights(2, 2, 3, 3))
    assert "convolution" not in kernels(support.check(model))


def test_an_image_smaller_than_the_window_is_refused_at_run_time():
    with support.build(model_of("float[1,2,n] x", "y = Conv(x, w)", w=weights(2, 2, 5))) as model:
        assert_fails(model, {"x": normal(1, 2, 4)}, "window is larger")


@pytest.mark.parametrize(
    ("attribute", "message"),
    [("group=2", "channels"), ("strides=[0]", "strides"), ("kernel_shape=[2]", "kernel_shape")],
)
def test_attributes_that_contradict_the_weights_are_refused(attribute, message):
    model = model_of("float[1,2,9] x", f"y = Conv<{attribute}>(x, w)", w=weights(2, 2, 5))
    with pytest.raises(graphkiln.GraphKilnError, match=message):
        support.build(model)
