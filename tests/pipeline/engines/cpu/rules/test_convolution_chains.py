import numpy as np
import pytest

from tests.ops_harness import model_of
from tests.support import check, fired, kernels, normal, random_feeds, refusals

CONSTANTS = {
    "stem": normal(16, 3, 3, 3) / 5,
    "widen": normal(96, 16, 1, 1) / 4,
    "depthwise": normal(96, 1, 3, 3) / 3,
    "square": normal(96, 96, 1, 1) / 10,
    "narrow": normal(16, 96, 1, 1) / 10,
    "half": (normal(16, 96, 1, 1) / 10).astype(np.float16),
    "large": normal(96, 96, 3, 3) / 30,
    "b": normal(96),
}
WIDE = """
    e = Conv(x, widen, b)
    wide = Relu(e)
"""
DEPTHWISE = "Conv<group=96, pads=[1, 1, 1, 1]>"
BLOCK = f"""{WIDE}
    d = {DEPTHWISE}(wide, depthwise)
    n = Conv(d, narrow)
    y = Add(n, x)
"""


def model(body, inputs="float[1,16,56,56] x"):
    return model_of(inputs, body, **CONSTANTS)


def calls(gear):
    return [kernel for kernel in kernels(gear) if not kernel.startswith("loop")]


def test_an_inverted_residual_block_is_one_call():
    gear = check(model(BLOCK))
    assert calls(gear) == ["chain"]
    assert "convolution_chains" in fired(gear)
    assert calls(check(model(BLOCK), options={"fusions": {"convolution_chains": False}})) == [
        "convolution",
        "depthwise",
        "convolution",
    ]


def test_a_chain_takes_free_shapes():
    free = model(BLOCK, "float[n,16,h,w] x")
    feeds = [random_feeds(free, n=n, h=h, w=w) for n, h, w in [(1, 1, 1), (3, 7, 130), (0, 5, 5)]]
    assert calls(check(free, *feeds)) == ["chain"]


def test_a_chain_may_start_at_the_picture_and_read_narrow_weights():
    body = """
        s = Conv<strides=[2, 2], auto_pad="SAME_UPPER">(picture, stem)
        e = Conv(s, widen)
        d = Conv<group=96, strides=[2, 2], dilations=[2, 2], pads=[2, 0, 1, 3]>(e, depthwise)
        w = Cast<to=1>(half)
        y = Conv(d, w)
    """
    gear = check(model(body, "float[2,3,171,170] picture"), options={"constant_folding": False})
    assert calls(gear) == ["chain"]


def test_a_residual_may_come_from_inside_the_chain():
    body = f"""{WIDE}
        d = {DEPTHWISE}(wide, depthwise)
        p = Conv(d, square)
        t = Tanh(p)
        q = Conv(t, square)
        y = Add(q, d)
    """
    assert calls(check(model(body))) == ["chain"]


@pytest.mark.parametrize(
    "ending",
    [
        f"d = {DEPTHWISE}(wide, depthwise) \n y = Add(d, wide)",
        f"d = {DEPTHWISE}(wide, depthwise) \n y = Concat<axis=1>(d, wide)",
    ],
)
def test_an_image_that_is_needed_later_is_stored(ending):
    gear = check(model(f"{WIDE}{ending}\n"))
    assert calls(gear) == ["convolution", "depthwise"]
    assert refusals(gear, "convolution_chains") == [
        "the images between the convolutions are needed elsewhere"
    ]


def test_small_images_and_heavy_layers_stay_apart():
    assert "chain" not in calls(check(model(BLOCK, "float[1,16,14,14] x")))
    assert calls(check(model(f"{WIDE}y = Conv(wide, large)\n"))) == ["convolution", "winograd"]
