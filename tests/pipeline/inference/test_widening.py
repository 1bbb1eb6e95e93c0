import ml_dtypes
import numpy as np
import pytest

import graphkiln
from tests.support import assert_same, build, check, fired, kernels, normal, parse, reference

HALF = np.float16
TOLERANCE = 1e-3  # One step of float16.
RMS_NORM = """g ({0}[1,4,32] x) => ({0}[1,4,32] y) {{
    squares = Mul(x, x)  power = ReduceMean<axes=[-1]>(squares)
    root = Sqrt(power)  y = Div(x, root) }}"""


def with_outliers(dtype):
    x = 20 * normal(1, 4, 32)
    x[0, [0, 2], 7] = 400
    return x.astype(dtype)


def run(model, **feeds):
    with build(model) as compiled:
        return compiled.run(feeds)


def test_a_written_out_norm_survives_an_outlier():
    check(parse(RMS_NORM.format("float16"), 17), {"x": with_outliers(HALF)}, tolerance=TOLERANCE)


def test_bfloat16_is_rounded_only_at_the_end():
    x = with_outliers(ml_dtypes.bfloat16)
    wide = x.astype(np.float64)
    wanted = (wide / np.sqrt((wide**2).mean(-1, keepdims=True))).astype(x.dtype)
    assert run(parse(RMS_NORM.format("bfloat16"), 17), x=x)["y"].tobytes() == wanted.tobytes()


@pytest.mark.parametrize(
    "body",
    [
        "s = ReduceSum(big, last)  t = Div(s, thousand)  y = Div(t, thousand)",  # Pooling.
        "m = Sub(x, big)  n = Add(m, big)  y = Softmax(n)",
        "same = Cast<to=10>(big)  y = Sqrt(same)",
        "single = Cast<to=1>(big)  r = Sqrt(single)  y = Cast<to=10>(r)",
        "n = LayerNormalization(big, ones)  y = Neg(n)",
        "p = MatMul(big, w)  q = Relu(p)  y = Div(q, thousand)",
        """y = If(yes) <then_branch = a () => (float16[R,C] p) { s = Mul(x, x)  p = Sqrt(s) },
                        else_branch = b () => (float16[R,C] q) { q = Neg(x) }>""",
    ],
)
def test_float32_is_kept_as_in_onnx_runtime(body):
    text = f"g (float16[4,32] x, bool yes) => (float16[R,C] y) {{ big = Mul(x, x)  {body} }}"
    constants = {"last": [-1], "thousand": HALF(1000), "ones": np.ones(32, HALF)}
    model = parse(text, **constants, w=normal(32, 8, dtype=HALF))
    feeds = {"x": with_outliers(HALF)[0], "yes": np.array(True)}
    assert np.isfinite(reference(model, feeds)["y"]).all()
    check(model, feeds, tolerance=TOLERANCE)


def test_float32_passes_through_any_number_of_views():
    text = """g (float16[2,2] x) => (float16[4,2] y) {
        s = Mul(x, x)  t = Transpose(s)  c = Concat<axis=0>(t, x)  y = Sqrt(c) }"""
    y = run(parse(text), x=HALF([[400, 4], [900, 1]]))["y"]
    assert y.tolist() == [[400, 900], [4, 1], [20, 2], [30, 1]]


def test_folded_rotary_angles_keep_their_digits():
    text = """g (float16[64,4] x) => (float16[64,4] y) {
        angles = Mul(positions, rates)  c = Cos(angles)  y = Mul(x, c) }"""
    positions = HALF(np.arange(1900, 1964)).reshape(64, 1)
    model = parse(text, positions=positions, rates=HALF([0.9, 0.7, 0.3, 0.1]))
    check(model, tolerance=TOLERANCE)


def test_the_models_own_casts_round():
    text = """g (float16[3] x) => (float16[3] s, float[3] back, float16[3] root, bool[3] over) {
        s = Mul(x, x)  single = Cast<to=1>(s)  half = Cast<to=10>(single)
        back = Cast<to=1>(half)  root = Sqrt(half)  over = IsInf(s) }"""
    got = run(parse(text), x=HALF([400, 47, 3]))
    assert got["back"].tolist() == got["s"].tolist() == [np.inf, 2208, 9]
    assert got["root"][0] == np.inf
    assert got["over"].tolist() == [True, False, False]


def test_weights_stay_narrow_and_kernels_fuse():
    text = """g (int64[8] ids, float16[1,8,6,6] image) => (float16[8,96] y, float16[1,32,4,4] z) {
        rows = Gather(table, ids)  p = MatMul(rows, w)  q = Add(p, bias)  y = Relu(q)
        c = Conv(image, filters)  z = Relu(c) }"""
    shapes = {"table": (4000, 64), "w": (64, 96), "bias": (96,), "filters": (32, 8, 3, 3)}
    model = parse(text, **{name: normal(*shape, dtype=HALF) for name, shape in shapes.items()})
    gear = check(model, tolerance=TOLERANCE)
    assert {"linear", "narrow_weights_into_convolution", "epilogue_into_convolution"} <= set(
        fired(gear)
    )
    assert "gemm" in kernels(gear)


def test_a_loop_rounds_its_state_and_nothing_within_an_iteration():
    text = """g (float16[4] x) => (float16[4] y) {
        y = Loop(trips, , x) <body = b (int64 i, bool on, float16[4] h) => (bool go, float16[4] r) {
            go = Identity(on)  s = Mul(h, x)  t = Add(s, h)  r = Sqrt(t) }> }"""
    check(parse(text, trips=np.array(5)), {"x": HALF([400, 0.3, 7, 900])}, tolerance=0)


def test_dequantized_weights_are_rounded_as_in_onnx_runtime():
    text = """g (float16[64,64] x) => (float16[64,64] y) {
        w = DequantizeLinear(codes, step)  p = MatMul(x, w)  y = Sin(p) }"""
    model = parse(text, codes=(40 * normal(64, 64)).astype(np.int8), step=HALF(1.37))
    check(model, {"x": np.eye(64, dtype=HALF)}, tolerance=TOLERANCE)


@pytest.mark.parametrize(
    "options", [{"pin": {"Mul_0": "framework"}}, {"exclude_engines": "native"}]
)
def test_float32_is_kept_whichever_engine_runs_a_node(options):
    model = parse(RMS_NORM.format("float16"), 17)
    model.graph.node[0].name = "Mul_0"
    feeds = {"x": with_outliers(HALF)}
    check(model, feeds, tolerance=TOLERANCE, fallback=True, options=options)


def test_a_framework_gets_the_types_of_the_source():
    text = """g (float16[4] x) => (string[4] words, float16[4] y) {
        s = Mul(x, x)  words = Cast<to=8>(s)  y = Sqrt(s) }"""
    feeds = {"x": HALF([1, 2, 3, 4])}
    with build(parse(text), fallback=True) as compiled:
        assert_same(compiled.run(feeds), reference(parse(text), feeds))


def test_an_overflow_in_the_last_rounding_is_reported():
    model = parse("g (float16[2] x) => (float16[2] y) { y = Mul(x, x) }")
    with build(model, options={"check_overflow": True}) as compiled:
        assert compiled.run({"x": HALF([2, 3])})["y"].tolist() == [4, 9]
        with pytest.raises(graphkiln.GraphKilnError, match="made infinity"):
            compiled.run({"x": HALF([2, 400])})
