import numpy as np
import pytest

from tests.ops_harness import model_of
from tests.support import check, fired, normal, refusals

CONSTANTS = {
    "w": normal(8, 8, 3, 3) / 8,
    "point": normal(8, 8, 1, 1),
    "depthwise": normal(8, 1, 3, 3),
    "half": normal(8, 8, 3, 3, dtype=np.float16),
    "bytes": (normal(8, 8, 3, 3) * 30).astype(np.int8),
    "byte_point": (normal(8, 8, 1, 1) * 30).astype(np.int8),
    "ones": np.ones(8, np.int8),
    "b": normal(8),
    "positive": 1 + normal(8, seed=1) ** 2,
    "each": normal(1, 8, 1, 1),
    "infinite": np.full((8, 1, 1), np.inf, np.float32),
}
CONVOLUTIONS = [
    "Conv<pads=[1, 1, 1, 1]>(x, w, b)",
    "Conv(x, point)",
    "Conv<group=8, pads=[1, 1, 1, 1]>(x, depthwise)",
]
NORMALISE = "BatchNormalization(c, b, positive, b, positive)"


def compiled(body, inputs="float[2,8,8,8] x"):
    model = model_of(inputs, body.replace(" \n ", "\n") + "\n", **CONSTANTS)
    return check(model, options={"constant_folding": False})  # Or small weights are widened.


def loops(gear):
    """Return the generated loops, but for those that change the layout at the model's ends."""
    return [task.kernel for task in gear.tasks[1:-1] if task.kernel.startswith("loop")]


@pytest.mark.parametrize("conv", CONVOLUTIONS)
def test_a_residual_block_becomes_calls_alone(conv):
    gear = compiled(f"""
        first = Conv(x, point)
        c = {conv.replace("(x", "(first")}
        n = {NORMALISE}
        m = Mul(each, n)
        d = Div(m, 3.0)
        s = Sub(d, each)
        r = Add(first, s)
        y = Relu(r)
    """)
    assert fired(gear) == ["affine_into_convolution", "epilogue_into_convolution"]
    assert not loops(gear)


def test_a_transposed_convolution_takes_its_scale_and_activation_but_no_residual():
    gear = compiled(f"""
        c = ConvTranspose<strides=[2, 2]>(x, w, b)
        n = {NORMALISE}
        y = LeakyRelu(n)
        same = ConvTranspose<pads=[1, 1, 1, 1]>(x, w)
        z = Add(same, x)
    """)
    assert fired(gear) == ["affine_into_convolution", "epilogue_into_convolution"]


@pytest.mark.parametrize(
    "after",
    ["Mul(c, b)", "Sub(each, c)", "Div(each, c)", "Mul(c, infinite)", "Mul(c, c)"],
    ids=["along-the-width", "subtrahend", "divisor", "infinite", "square"],
)
def test_what_only_looks_like_a_scale_is_not_folded(after):
    gear = compiled(f"a = Abs(x) \n p = Abs(point) \n c = Conv(a, p) \n y = {after}")
    assert "affine_into_convolution" not in fired(gear)


@pytest.mark.parametrize(
    "after",
    [
        "y = Div(c, tiny)",
        "y = Div(c, 0.0)",
        "d = Mul(c, 1e20) \n y = Mul(d, 1e20)",
        "y = BatchNormalization<epsilon=1e-30>(c, b, b, zeros, zeros)",
    ],
)
def test_factors_that_would_overflow_the_weights_are_not_folded(after):
    body = f"c = Conv(x, w) \n {after}".replace(" \n ", "\n") + "\n"
    constants = {"tiny": np.float32(1e-39), "zeros": np.zeros(8, np.float32), "b": normal(8)}
    model = model_of("float[1,8,8,8] x", body, w=normal(8, 8, 3, 3) / 2**24, **constants)
    assert "affine_into_convolution" not in fired(check(model))


def test_nothing_is_folded_into_weights_that_arrive_at_run_time():
    gear = compiled(f"c = Conv(x, v) \n y = {NORMALISE}", "float[1,8,4,4] x, float[8,8,3,3] v")
    assert refusals(gear, "affine_into_convolution") == ["the weights are not constant"]


def test_a_result_that_is_needed_elsewhere_stays():
    gear = compiled(f"c = Conv(x, w) \n y = Relu(c) \n z = {NORMALISE}")
    assert not fired(gear)
    assert refusals(gear, "epilogue_into_convolution")
    assert refusals(gear, "affine_into_convolution")


@pytest.mark.parametrize("pad", ["[0, 0, 1, 2, 0, 0, 0, 1]", "[2, 1], 0.0, [-1]"])
def test_zero_padding_joins_the_convolution(pad):
    gear = compiled(f"p = Pad(x, {pad}) \n y = Conv<pads=[1, 0, 0, 1], strides=[2, 2]>(p, w)")
    assert fired(gear) == ["pad_into_convolution"]


@pytest.mark.parametrize(
    ("pad", "attribute"),
    [
        ('Pad<mode="reflect">(x, [0, 0, 1, 1, 0, 0, 1, 1])', "group=1"),
        ("Pad(x, [0, 0, 1, 1, 0, 0, 1, 1], 2.0)", "group=1"),
        ("Pad(x, [1, 0, 1, 1, 0, 0, 1, 1])", "group=1"),
        ("Pad(x, [0, 0, -1, 1, 0, 0, 1, 1])", "group=1"),
        ("Pad(x, [0, 0, 1, 1, 0, 0, 0, 0])", 'auto_pad="SAME_UPPER"'),
    ],
)
def test_other_padding_stays_apart(pad, attribute):
    assert refusals(compiled(f"p = {pad} \n y = Conv<{attribute}>(p, w)"), "pad_into_convolution")


@pytest.mark.parametrize(
    "body",
    [
        "v = Cast<to=1>(half) \n c = Conv(x, v)",
        "v = DequantizeLinear<axis=0>(bytes, positive) \n c = Conv(x, v)",
        "v = DequantizeLinear(byte_point, 0.3) \n c = Conv(x, v)",
        "v = DequantizeLinear(bytes, positive) \n c = ConvTranspose<strides=[2, 2]>(x, v)",
    ],
)
def test_narrow_weights_stay_narrow(body):
    gear = compiled(f"{body} \n y = {NORMALISE}")
    assert fired(gear) == ["narrow_weights_into_convolution", "affine_into_convolution"]


@pytest.mark.parametrize(
    "weights", ["<axis=1>(bytes, positive)", "<axis=0>(bytes, positive, ones)"]
)
def test_weights_that_are_not_a_scale_for_each_filter_are_widened(weights):
    gear = compiled(f"v = DequantizeLinear{weights} \n y = Conv(x, v)")
    assert refusals(gear, "narrow_weights_into_convolution")
