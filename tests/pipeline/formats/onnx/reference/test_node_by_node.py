"""The reference, node by node."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from graphkiln.pipeline.formats.onnx.reference.node_by_node import NodeByNode
from graphkiln.pipeline.formats.reference import Noise, OutsideDomain
from tests.commands import command, save_model
from tests.support import normal, parse, reference


def stepwise(model):
    return NodeByNode(model, onnx.numpy_helper.to_array, libraries=())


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


@pytest.mark.parametrize(
    "body",
    [
        "wide = Cast<to=1>(x)  less = Sub(wide, shift)  y = Cast<to=16>(less)",
        "p = MatMul(x, w)  s = Softmax(p)  k = Cast<to=16>(shift)  y = Sub(s, k)",
        "q = Mul(x, x)  m = ReduceMean<axes=[1]>(q)  r = Sqrt(m)  n = Div(x, r)  "
        "k = CastLike(shift, x)  y = Add(n, k)",
    ],
)
def test_a_model_in_bfloat16_is_verified(body, tmp_path):
    text = f"g (bfloat16[n,8] x) => (bfloat16[n,8] y) {{ {body} }}"
    w, built = normal(8, 8).astype(ml_dtypes.bfloat16), tmp_path / "m.kiln"
    source = save_model(text, tmp_path / "m.onnx", w=w, shift=np.float32(0.1))
    command("compile", source, "-o", built, "--no-verify")
    assert "is verified" in command("verify", built, "--against", source).out
    other = save_model(text, tmp_path / "other.onnx", w=w, shift=np.float32(0.9))
    assert "Output 'y' is off" in command("verify", built, "--against", other, status=1).err


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(h, w)  h = Cast<to=10>(x)  y = Cast<to=1>(p)",  # As the converter orders them.
        "h = CastLike(x, w)  p = MatMul(h, w)  y = CastLike(p, x)",
        "y = Cast<to=1>(s)  s = Sin(m)  m = Mul(h, k)  h = Cast<to=10>(x)",
    ],
)
def test_a_cast_to_float16_that_onnx_runtime_drops_refuses_no_model(body, tmp_path):
    text = f"g (float[4,8] x) => (float[4,8] y) {{ {body} }}"
    source = save_model(text, tmp_path / "m.onnx", w=np.float16(normal(8, 8)), k=np.float16(300))
    assert "verified on" in command("compile", source, "-o", tmp_path / "m.kiln").out
