"""Tiny models, each of a kind that has tripped a public model compiler."""

import numpy as np
import onnx
import pytest
from onnx import helper

import graphkiln
from tests.support import assert_same, build, check, normal, parse, random_feeds, reference


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def test_a_layer_norm_lookalike_scales_along_another_axis():
    model = parse(
        """g (float[2,6,6] x) => (float[2,6,6] y) {
            mean = ReduceMean <axes = [-1]> (x)
            centred = Sub (x, mean)
            squared = Pow (centred, two)
            variance = ReduceMean <axes = [-1]> (squared)
            shifted = Add (variance, eps)
            deviation = Sqrt (shifted)
            unit = Div (centred, deviation)
            scaled = Mul (unit, gain)
            y = Add (scaled, bias)
        }""",
        opset=17,
        two=f32(2),
        eps=f32(1e-5),
        gain=normal(6, 1),
        bias=normal(6, 1, seed=1),
    )
    check(model)


def test_folding_does_not_store_a_tiled_constant(tmp_path):
    model = parse(
        """g (float[1,4096] x) => (float[1,4096] y) {
            big = Tile (patch, repeats)
            y = MatMul (x, big)
        }""",
        patch=np.rint(normal(8, 8)),
        repeats=i64([512, 512]),
    )
    onnx.save(model, tmp_path / "model.onnx")
    path = graphkiln.compile(tmp_path / "model.onnx", tmp_path / "model.kiln", fallback=False)
    assert path.stat().st_size < 500_000  # Folded, it would take 64 MiB.
    feeds = {"x": np.rint(normal(1, 4096))}
    assert_same(graphkiln.load(path).run(feeds), reference(model, feeds), tolerance=0)


def test_an_initializer_among_the_inputs_is_only_a_default():
    model = parse(
        """g (float[3,4] x, float[4] gain) => (float[3,4] y) {
            squared = Mul (gain, gain)
            y = Mul (x, squared)
        }""",
        gain=f32([2, 3, 4, 5]),
    )
    check(model, {"x": normal(3, 4), "gain": normal(4)}, {"x": normal(3, 4)})


def test_an_input_and_a_constant_can_be_rank_0_outputs():
    text = "g (float step) => (float limit, float step, float next) { next = Add (step, limit) }"
    check(parse(text, limit=f32(7.5)))


def test_what_only_a_branch_reads_is_kept():
    model = parse(
        """g (bool flag, float[2,3] x) => (float[2,3] y) {
            rectified = Relu (x)
            y = If (flag) <
                then_branch = taken () => (float[2,3] a) { a = Mul (rectified, weight) },
                else_branch = other () => (float[2,3] b) { b = Sub (x, weight) }>
        }""",
        weight=normal(3),
    )
    check(model, *({"flag": np.array(flag), "x": normal(2, 3)} for flag in (True, False)))


def test_nodes_may_be_stored_out_of_order():
    model = parse(
        """g (float[2,4] x) => (float[2,3] y) {
            product = MatMul (x, w)
            biased = Add (product, b)
            y = Sigmoid (biased)
        }""",
        w=normal(4, 3),
        b=normal(3),
    )
    model.graph.node.reverse()
    check(model)


def test_local_functions_pass_attributes_on():
    model = parse(
        """g (float[3,4] x) => (float[3,4] y) {
            first = blocks.Residual <slope = 0.1> (x)
            y = blocks.Residual <slope = 0.7> (first)
        }
        <domain: "blocks", opset_import: ["" : 20]>
        Leak <rate> (v) => (r) { r = LeakyRelu <alpha: float = @rate> (v) }
        <domain: "blocks", opset_import: ["" : 20, "blocks" : 1]>
        Residual <slope> (v) => (r) {
            first = blocks.Leak <rate: float = @slope> (v)
            r = Add (v, first)
        }""",
        domains=["blocks"],
    )
    x = y = normal(3, 4)
    for slope in f32([0.1, 0.7]):
        y = y + np.where(y < 0, slope * y, y)
    assert_same(build(model).run({"x": x}), {"y": y})


def test_names_that_differ_only_in_punctuation_stay_apart():
    inputs, outputs = ["tower/in:0", "tower_in_0", "tower.in.0"], ["head/得分 é:0", "0"]
    nodes = [
        helper.make_node("Sub", inputs[:2], ["float"], name="tower/sub:0"),
        helper.make_node("Mul", ["float", inputs[2]], outputs[:1], name='"*/ #error\n'),
        helper.make_node("Abs", ["float"], outputs[1:]),
    ]
    ports = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 3]) for name in names]
        for names in (inputs, outputs)
    ]
    graph = helper.make_graph(nodes, "g", *ports)
    check(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]))


def test_a_shape_tensor_may_lie_in_external_data(tmp_path):
    model = parse(
        """g (float[2,3,4] x) => (float[2,5] y) {
            flat = Reshape (x, target)
            y = MatMul (flat, w)
        }""",
        target=i64([2, 12]),
        w=normal(12, 5),
    )
    wanted = reference(model, feeds := random_feeds(model))
    source = tmp_path / "model.onnx"
    onnx.save(model, source, save_as_external_data=True, location="weights.bin", size_threshold=0)
    path = graphkiln.compile(source, tmp_path / "model.kiln", fallback=False)
    assert_same(graphkiln.load(path).run(feeds), wanted)


def test_a_dimension_declared_as_minus_one_is_free():
    model = parse(
        """g (float[N,4] x) => (float[N,4] y) {
            shape = Shape (x)
            batch = Gather (shape, zero)
            count = Cast <to = 1> (batch)
            y = Div (x, count)
        }""",
        zero=i64(0),
    )
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = -1
    check(model, {"x": normal(3, 4)}, {"x": normal(5, 4)})


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    model = parse(
        """g (float[1,2,7,7] x) => (float[N,C,H,W] y) {
            y = MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1],
                         ceil_mode = 1> (x)
        }""",
        opset=22,
    )
    assert check(model).outputs[0].shape == (1, 2, 4, 4)


def test_softmax_before_opset_13_spans_all_trailing_axes():
    model = parse("g (float[2,3,2,4] x) => (float[2,3,2,4] y) { y = Softmax (x) }", opset=11)
    powers = np.exp((x := normal(2, 3, 2, 4)).astype(np.float64))
    wanted = f32(powers / powers.sum((1, 2, 3), keepdims=True))
    assert_same(build(model).run({"x": x}), {"y": wanted})


def test_int64_keeps_all_its_bits():
    model = parse("g (int64[6] a, int64[6] b) => (int64[6] total) { total = Add (a, b) }")
    rng = np.random.default_rng(0)
    check(model, {"a": rng.integers(2**54, 2**60, 6), "b": rng.integers(-(2**40), 2**40, 6)})


def test_integer_division_and_remainders_keep_their_signs_also_when_folded():
    model = parse(
        """g (int32[8] a, int32[8] b)
            => (int32[8] quotient, int32[8] modulo, int32[8] remainder, int32[3,8] folded) {
            quotient = Div (a, b)
            modulo = Mod (a, b)
            remainder = Mod <fmod = 1> (a, b)
            known_quotient = Div (top, bottom)
            known_modulo = Mod (top, bottom)
            known_remainder = Mod <fmod = 1> (top, bottom)
            known = Concat <axis = 0> (known_quotient, known_modulo, known_remainder)
            folded = Add (a, known)
        }""",
        top=(top := np.int32([[11, -11, 11, -11, 1, -1, 12, -12]])),
        bottom=(bottom := np.int32([[4, 4, -4, -4, -4, 4, -4, 4]])),
    )
    check(model, {"a": top[0] * 3 + 1, "b": bottom[0]})


def test_nan_survives_relu_clip_and_max_in_vectors_and_in_tails():
    model = parse(
        """g (float[67] x, float[67] other) => (float[67] relu, float[67] clip, float[67] larger) {
            relu = Relu (x)
            clip = Clip (x, low, high)
            larger = Max (x, other)
        }""",
        low=f32(0),
        high=f32(6),
    )
    x, other = normal(67), normal(67, seed=1)
    x[[2, 66]], x[5], x[6], other[[3, 65]] = np.nan, np.inf, -np.inf, np.nan
    wanted = {"relu": np.maximum(x, 0), "clip": np.clip(x, 0, 6), "larger": np.maximum(x, other)}
    assert_same(build(model).run({"x": x, "other": other}), wanted)


def test_a_float16_mean_survives_a_sum_beyond_float16():
    text = "g (float16[1,2,48,48] x) => (float16[1,2,1,1] y) { y = ReduceMean <axes = [2,3]> (x) }"
    x = np.random.default_rng(0).uniform(60, 200, (1, 2, 48, 48)).astype(np.float16)
    y = build(parse(text, opset=17)).run({"x": x})["y"]
    assert y.ravel() == pytest.approx(x.astype(np.float64).mean((2, 3)).ravel(), rel=1e-3)


@pytest.mark.parametrize("shift", [(), (8,)], ids=["scalar", "per-channel"])
@pytest.mark.parametrize("product", ["MatMul (x, matrix)", "Conv (x, filters)"])
def test_rounding_by_a_large_addition_is_not_cancelled(product, shift):
    model = parse(
        f"""g (float[1,8,8,8] x) => (float[1,8,8,8] y) {{
            p = {product}
            shifted = Add (p, magic)
            y = Sub (shifted, magic)
        }}""",
        matrix=normal(8, 8),
        filters=normal(8, 8, 1, 1),
        magic=np.full((*shift, 1, 1) if shift and "Conv" in product else shift, 1.5 * 2**23, "f"),
    )
    check(model, tolerance=0)
