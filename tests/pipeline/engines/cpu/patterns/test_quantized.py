import numpy as np
import pytest

from tests.contrib_harness import codes
from tests.ops_harness import model_of
from tests.support import check, fired, kernels, normal, refusals

# Scales that are powers of two make the reference's float32 sums exact, and its ties real.
CONSTANTS = {
    "w": codes(np.int8, 20, 32, 3, 3),
    "square": codes(np.int8, 32, 32, 3, 3),
    "unsigned": codes(np.uint8, 20, 32, 3, 3),
    "matrix": codes(np.int8, 7, 400),
    "by_filter": np.float32(2) ** -(np.arange(20, dtype=np.float32) % 3 + 9),
    "by_channel": np.full(32, 2**-9, np.float32),
    "bias": np.rint(normal(20) * 8) / 8,
    "zeros": np.arange(118, 138, dtype=np.uint8),
    "z": np.uint8(121),
    "signed_z": np.int8(-3),
}
IMAGE = "a = DequantizeLinear(x, 0.125, z)"
FILTERS = "f = DequantizeLinear<axis=0>(w, by_filter)"


def checked(*body, shape=(2, 32, 9, 7), declared="n,32,h,7"):
    model = model_of(f"uint8[{declared}] x", "\n".join(body), **CONSTANTS)
    return check(model, {"x": codes(np.uint8, *shape)})


@pytest.mark.parametrize(
    ("filters", "ending"),
    [
        (FILTERS, "y = QuantizeLinear(c, 0.25, z)"),
        (FILTERS, "r = Relu(c)\n y = QuantizeLinear(r, 0.25, signed_z)"),
        (FILTERS, "r = Clip(c, -1.3, 6.0)\n y = QuantizeLinear(r, 0.25, z)"),
        (FILTERS, "y = LeakyRelu(c)"),
        ("f = DequantizeLinear<axis=0>(unsigned, by_filter, zeros)", "y = QuantizeLinear(c, 0.5)"),
    ],
)
def test_a_dequantized_convolution_and_what_follows_are_one_integer_product(filters, ending):
    convolution = "c = Conv<pads=[1,0,2,1], strides=[2,1]>(a, f, bias)"
    gear = checked(IMAGE, filters, convolution, ending)
    assert fired(gear) == ["quantized_convolution"]
    assert "integer_convolution" in kernels(gear)
    assert not any("QuantizeLinear" in kernel for kernel in kernels(gear))


def test_a_residual_is_added_before_the_result_is_quantized():
    gear = checked(
        IMAGE,
        "f = DequantizeLinear(square, 0.001953125)",
        "c = Conv<pads=[1,1,1,1]>(a, f)\n s = Add(c, a)\n y = QuantizeLinear(s, 0.25, z)",
        declared="2,32,9,7",
    )
    assert fired(gear) == ["quantized_convolution"]


@pytest.mark.parametrize(
    ("image", "filters", "reason"),
    [
        ("a = DequantizeLinear(x, by_channel)", FILTERS, "one float32 scale"),
        (IMAGE, "f = DequantizeLinear<axis=1>(square, by_channel)", "for each filter"),
    ],
)
def test_convolutions_that_stay_in_float32(image, filters, reason):
    gear = checked(image, filters, "y = Conv(a, f)", shape=(1, 32, 9, 9), declared="1,32,h,w")
    assert "integer_convolution" not in kernels(gear)
    assert reason in refusals(gear, "quantized_convolution")[0]


def test_a_product_quantizes_its_own_result():
    gear = checked(
        IMAGE,
        "m = DequantizeLinear(matrix, 0.0078125)\n p = MatMul(a, m)",
        "few = QuantizeLinear(p, 0.25, z)",
    )
    assert kernels(gear) == ["integer_gemm"]


SILU = """s = Sigmoid(a)
    q = QuantizeLinear(s, 0.004)
    gate = DequantizeLinear(q, 0.004)
    m = Mul(a, gate)
    y = QuantizeLinear(m, 0.07, signed_z)"""


def test_a_quantized_activation_is_a_table():
    gear = checked(IMAGE, SILU)
    assert (fired(gear), len(gear.tasks)) == (["byte_table"], 1)


def test_a_table_of_signed_bytes_starts_at_the_least():
    body = "a = DequantizeLinear(x, 0.03, signed_z)\n t = Tanh(a)\n y = QuantizeLinear(t, 0.01, z)"
    gear = check(model_of("int8[256] x", body, **CONSTANTS), {"x": np.arange(256).astype(np.int8)})
    assert fired(gear) == ["byte_table"]


@pytest.mark.parametrize(
    "body",
    [
        ["a = DequantizeLinear(x, by_channel)", SILU],
        [IMAGE, SILU, "other = Transpose(s)"],
        [IMAGE, "t = Transpose<perm=[0,1,3,2]>(a)", SILU.replace("(a)", "(t)")],
    ],
    ids=["scales by channel", "a float is needed elsewhere", "it is not pointwise"],
)
def test_what_is_no_function_of_one_byte_gets_no_table(body):
    assert not fired(checked(*body, shape=(1, 32, 7, 7), declared="1,32,7,7"))
