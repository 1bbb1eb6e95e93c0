"""The reference, node by node."""

import numpy as np
import onnx
import pytest

from graphkiln.pipeline.verify.onnx_stepwise import Stepwise
from graphkiln.pipeline.verify.reference import Noise, OutsideDomain
from tests.support import normal, parse, reference


def stepwise(model):
    return Stepwise(model, onnx.numpy_helper.to_array, libraries=())


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<pads=[1,0,0,1], strides=[2,1]>(x, square)",
        "y = ConvTranspose<strides=[2,3], pads=[1,0,0,2], output_padding=[1,0]>(x, square, bias)",
        "y = ConvTranspose<group=2, dilations=[2,1]>(x, square)",
        "e = Erf(x)  y = Softplus(e)",
        "n = InstanceNormalization(x, bias, bias)  r = LeakyRelu(n)  y = GlobalAveragePool(r)",
        "s = SplitToSequence<axis=1>(x)  y = ConcatFromSequence<axis=0>(s)",
    ],
)
def test_float64_agrees_with_onnx_runtime(body):
    model = parse(
        f"g (float[2,4,5,6] x) => (float[a,b,c,d] y) {{ {body} }}",
        square=normal(4, 4, 3, 2),
        bias=normal(4),
    )
    feeds = {"x": normal(2, 4, 5, 6)}
    exact = stepwise(model).run_exactly(feeds)["y"]
    assert exact.dtype == np.float64
    np.testing.assert_allclose(exact, reference(model, feeds)["y"], atol=1e-5)


def test_float64_keeps_what_float32_loses_in_a_convolution():
    model = parse(
        "g (float[1,1,3] x) => (float[1,1,1] y) { y = Conv(x, w) }", w=np.ones((1, 1, 3), "f")
    )
    assert stepwise(model).run_exactly({"x": np.float32([[[1e9, 1, -1e9]]])})["y"] == 1


def test_shaking_moves_what_is_rounded_and_spares_counts():
    model = parse("g (float[n] x) => (float[n] y) { y = Div(x, k) }", k=np.float32(41))
    y = stepwise(model).run_rounded({"x": np.float32([82, 0, 1])}, Noise(1e-3, 0), True)["y"]
    assert y[:2].tolist() == [2, 0]
    assert 1e-6 < abs(y[2] * 41 - 1) <= 1e-3


@pytest.mark.parametrize(
    "body", ["l = Log(x)  y = Relu(l)", "i = Cast<to=2>(x)  y = Cast<to=1>(i)"]
)
def test_an_undefined_result_is_seen_though_the_output_hides_it(body):
    source = stepwise(parse(f"g (float[1] x) => (float[1] y) {{ {body} }}"))
    source.run_rounded({"x": np.float32([3])}, Noise(1e-5, 0), checked=True)
    with pytest.raises(OutsideDomain):
        source.run_rounded({"x": np.float32([-3])}, Noise(1e-5, 0), checked=True)


def test_shaking_does_not_overflow_a_mask():
    lowest = np.full(50, np.finfo(np.float32).min)
    model = parse("g (float[50] x) => (float[50] y) { y = Mul(x, lowest) }", lowest=lowest)
    y = stepwise(model).run_rounded({"x": np.zeros(50, "f")}, Noise(1e-5, 0), True)["y"]
    assert not y.any()
