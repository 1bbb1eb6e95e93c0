"""Models on which Winograd's and Strassen's methods would go wrong without their guards."""

import numpy as np
import pytest

from tests.support import build, check, kernels, normal, parse, reference

SIDES = {"3x3": ((24, 24), 3), "1-d": ((300,), 5), "7x7": ((40, 40), 7)}
each_window = pytest.mark.parametrize(("sides", "taps"), SIDES.values(), ids=SIDES)


def run(model, **feeds):
    with build(model) as compiled:
        return compiled.run(feeds)["y"], kernels(compiled.description.gears[0])


def convolution(weights, sides, then="y = Identity(c)", kind="float", **constants):
    shape = ",".join(map(str, [1, weights.shape[1], *sides]))
    free = ",".join("?" * weights.ndim)
    text = f"g ({kind}[{shape}] x) => ({kind}[{free}] y) {{ c = Conv(x, w)\n {then} }}"
    return parse(text, w=weights, **constants)


@each_window
def test_a_kernel_of_ones_counts_exactly(sides, taps):
    model = convolution(np.ones((16, 16, *[taps] * len(sides)), np.float32), sides)
    mask = np.ones((1, 16, *sides), np.float32)
    mask[..., 6:19] = 0
    np.testing.assert_array_equal(run(model, x=mask)[0], reference(model, {"x": mask})["y"])


@each_window
@pytest.mark.parametrize(
    ("marker", "kind"), [(-9999, "float"), (-1e9, "float"), (-9999, "float16")]
)
def test_a_marker_leaves_the_windows_beside_it_alone(sides, taps, marker, kind):
    dtype = np.float16 if kind == "float16" else np.float32
    weights = normal(32, 16, *[taps] * len(sides), dtype=dtype) / 30
    model, x = convolution(weights, sides, kind=kind), abs(normal(1, 16, *sides, dtype=dtype))
    x[..., 14:] = marker
    y, used = run(model, x=x)
    assert "winograd" in used
    wanted = reference(model, {"x": x})["y"][..., : 15 - taps]
    np.testing.assert_allclose(y[..., : 15 - taps], wanted, atol=1e-5 if kind == "float" else 4e-3)


@each_window
def test_a_hole_gives_zeros_and_a_flat_picture_a_flat_result(sides, taps):
    x = normal(1, 16, *[1] * len(sides)) + np.zeros(sides, np.float32)
    x[..., :11] = 0
    y, used = run(convolution(normal(32, 16, *[taps] * len(sides)), sides), x=x)
    assert "winograd" in used
    assert not y[..., : 12 - taps].any()
    flat = y[0, ..., 11:].reshape(32, -1)
    assert (flat == flat[:, :1]).all()


@pytest.mark.parametrize("test", ["Equal", "GreaterOrEqual"])
def test_a_test_for_equality_finds_every_peak_of_a_repeating_picture(test):
    peaks = f"""heat = Sigmoid(c)
        pooled = MaxPool<kernel_shape=[5, 5], pads=[2, 2, 2, 2]>(heat)
        is_peak = {test}(heat, pooled)
        y = Cast<to=1>(is_peak)"""
    model = convolution(normal(16, 16, 3, 3) / 12, (24, 24), peaks)
    gear = check(model, {"x": np.tile(normal(1, 16, 2, 2), (12, 12))}, tolerance=0)
    assert "winograd" not in kernels(gear)


def test_a_test_against_a_constant_keeps_the_fast_method():
    then = "high = GreaterOrEqual(c, level)\n y = Cast<to=1>(high)"
    model = convolution(normal(16, 16, 3, 3), (24, 24), then, level=np.float32(1000))
    assert "winograd" in kernels(check(model))


PRODUCTS = {
    "matmul": ("float[1,64,256] x", "y = MatMul(x, w)", lambda x: x[None]),
    "gemm": ("float[1,64,256] x", "m = Flatten<axis=2>(x)\n y = Gemm(m, w)", lambda x: x[None]),
    "1x1": (
        "float[1,8,8,256] x",
        """a = Transpose<perm=[0,3,1,2]>(x)
        c = Conv(a, filters)
        y = Transpose<perm=[0,2,3,1]>(c)""",
        lambda x: x.reshape(1, 8, 8, 256),
    ),
}


@pytest.mark.parametrize(("port", "body", "arrange"), PRODUCTS.values(), ids=PRODUCTS)
def test_a_huge_feature_moves_only_the_columns_that_weigh_it(port, body, arrange):
    w, x = normal(256, 256), normal(64, 256)
    w[5, ::2] = 0
    model = parse(f"g ({port}) => (y) {{ {body} }}", w=w, filters=w.T[..., None, None])
    model.graph.output[0].type.tensor_type.elem_type = 1
    wanted = (x.astype(float) @ w)[:, ::2]
    x[:, 5] = 1e6 * normal(64)
    y, _ = run(model, x=arrange(x))
    np.testing.assert_allclose(y.reshape(64, 256)[:, ::2], wanted, atol=1e-4)


@pytest.mark.parametrize(("dtype", "taps"), [("int8", 3), ("uint8", 3), ("int8", 5)])
def test_a_quantized_convolution_rounds_ties_to_even(dtype, taps):
    random, zero = np.random.default_rng(0), np.array(128 * (dtype == "uint8"), dtype)
    model = parse(
        f"""g ({dtype}[1,32,26,26] x) => ({dtype}[?,?,?,?] y) {{
            real = DequantizeLinear(x, eighth, zero)
            filters = DequantizeLinear(w, eighth)
            sums = Conv(real, filters)
            y = QuantizeLinear(sums, eighth, zero)
        }}""",
        w=np.int8(random.integers(-3, 4, (32, 32, taps, taps))),
        eighth=np.float32(0.125),
        zero=zero,
    )
    check(model, {"x": (random.integers(-8, 8, (1, 32, 26, 26)) + zero).astype(dtype)})
