import ml_dtypes
import numpy as np
import onnx
import pytest

import graphkiln
from tests.bf16_harness import WITHOUT_BF16
from tests.support import assert_same, build, normal, parse, reference

TIED = """g (int64[n] ids) => (float[n,1000] y) {
    [embed] e = Gather(table, ids)
    [dense] d = Gemm<transB=1>(e, w, b)
    t = Transpose(table)
    [head] y = MatMul(d, t)
}"""
WEIGHTS = {"table": normal(1000, 256), "w": normal(256, 256), "b": normal(256)}
IDS = {"ids": np.array([3, 999, -1, 0])}


def rounded(matrix, precision):
    if precision == "int8":
        scales = np.abs(matrix).max(axis=1, keepdims=True) / np.float32(127)
        return np.rint(matrix / scales) * scales
    return matrix.astype({"fp16": np.float16, "bf16": ml_dtypes.bfloat16}[precision]).astype("f")


@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.5), ("bf16", 0.5), ("int8", 0.25)])
def test_weights_are_stored_once_and_narrow_and_nothing_else_is_rounded(tmp_path, precision, share):
    onnx.save(parse(TIED, **WEIGHTS), source := tmp_path / "m.onnx")
    settings = {"precision": precision, "target": WITHOUT_BF16, "fallback": False}
    path = graphkiln.compile(source, tmp_path / "m.kiln", **settings)
    assert path.stat().st_size < share * source.stat().st_size + 200_000  # For the code.
    notes = " ".join(graphkiln.load(path).description.notes)
    assert ("bf16 narrows only the weights" in notes) == (precision == "bf16")
    narrow = {name: rounded(w, precision) if w.ndim == 2 else w for name, w in WEIGHTS.items()}
    assert_same(graphkiln.load(path).run(IDS), reference(parse(TIED, **narrow), IDS))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_convolution_s_weights_are_narrowed_by_output_channel(precision):
    text = "g (float[1,8,9,9] x) => (float[1,16,7,7] y) { y = Conv(x, w) }"
    w, feeds = normal(16, 8, 3, 3), {"x": normal(1, 8, 9, 9)}
    narrow = rounded(w.reshape(16, -1), precision).reshape(w.shape)
    got = build(parse(text, w=w), precision=precision).run(feeds)
    assert_same(got, reference(parse(text, w=narrow), feeds))


@pytest.mark.parametrize(
    ("precision", "options", "notes"),
    [
        ("mixed_fp16", {}, "2 in fp16, 1 in fp32. Kept in fp32: embed."),
        (
            "int8",
            {"activation_ranges": {"embed": [0, 1], "dense": [-4, 4]}},
            "products: 1. activation_ranges has no effect outside int8 products: embed.",
        ),
        ("int8", {"reduce_range": True}, "reduce_range has no effect: no node is calibrated."),
        ("fp16", {"pin": "head:framework"}, "Kept in fp32: head."),
        ("fp16", {"op_precisions": "Gemm:fp32,MatMul:follow"}, "Kept in fp32: dense, head."),
        (
            "int8",
            {"op_precisions": "Gemm:fp32", "node_precisions": "dense:bf16"},
            "1 in bf16, 2 in",
        ),
    ],
)
def test_a_node_s_precision_beats_its_op_s_which_beats_the_mode(precision, options, notes):
    model = build(
        parse(TIED, **WEIGHTS), precision=precision, options=options, fallback=True, verify=True
    )
    assert notes in " ".join(model.description.notes)


def test_weights_beyond_float16_stay_as_they_are():
    model = parse("g (float[2,8] x) => (float[2,8] y) { y = MatMul(x, w) }", w=normal(8, 8) * 1e5)
    assert (
        "Too large to narrow: y." in build(model, precision="fp16", verify=True).description.notes
    )


def test_inputs_and_outputs_take_other_types():
    model = parse(
        "g (float[3] x, int64[3] k) => (float[3] y, int64[3] j) { y = Neg(x)  j = Neg(k) }"
    )
    options = {"input_types": "all:float16,k:int32", "output_types": {"y": "float16"}}
    feeds = {"x": np.array([1, 0.1, -3], np.float16), "k": np.arange(3, dtype=np.int32)}
    got = build(model, options=options, verify=True).run(feeds)
    assert_same(got, {"y": -feeds["x"], "j": -np.arange(3)}, 0)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_table_that_is_read_through_a_transpose_is_narrowed_by_its_rows(precision):
    text = """g (int64[n] ids) => (float[n,64] y) {
        table = Transpose(columns)
        e = Gather(table, ids)
        y = MatMul(e, columns)
    }"""
    columns, feeds = normal(64, 64), {"ids": np.array([3, -1, 0])}
    wanted = reference(parse(text, columns=rounded(columns.T, precision).T), feeds)
    assert_same(build(parse(text, columns=columns), precision=precision).run(feeds), wanted)


@pytest.mark.parametrize("how", ["pinned", "unsupported"])
def test_a_subgraph_that_the_framework_runs_keeps_its_weights(how):
    to = 8 if how == "unsupported" else 1  # No native branch can give a string.
    text = f"""g (float[2,4,16] x, bool c) => (float[2,4,16] y, float z) {{
        [choice] y, t = If(c) <
            then_branch = a () => (p, r) {{
                m = MatMul(x, w)
                p = Softmax(m)
                r = Cast <to = {to}> (c)
            }},
            else_branch = b () => (q, s) {{ q = Abs(x) s = Cast <to = {to}> (c) }}>
        z = Cast <to = 1> (t)
    }}"""
    model, feeds = parse(text, 11, w=normal(16, 16)), {"x": normal(2, 4, 16), "c": np.array(True)}
    options = {"pin": "choice:framework"} if how == "pinned" else {}
    compiled = build(model, precision="fp16", fallback=True, options=options)
    assert_same(compiled.run(feeds), reference(model, feeds))
