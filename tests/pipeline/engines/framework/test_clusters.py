import numpy as np
import onnx
import pytest

import graphkiln
from tests.support import assert_same, build, check, normal, parse, reference

DIAMOND = """g (float[N,3] x) => (float[N,3] y) {
    [a] p = Tanh (x)
    [b] q = Exp (p)
    [c] r = Neg (q)
    [d] s = Add (r, p)
    [e] y = Mul (s, q)
}"""


def functions(model, framework, **options):
    options["pin"] = dict.fromkeys(framework, "framework")
    with build(model, fallback=True, options=options) as compiled:
        feeds = {"x": normal(5, 3)}
        assert_same(compiled.run(feeds), reference(model, feeds))
        return ["".join(function.sources) for function in compiled.description.functions]


@pytest.mark.parametrize(
    ("framework", "options", "wanted"),
    [
        ("abcde", {}, ["abcde"]),
        ("abde", {}, ["ab", "de"]),  # As one function, it would both feed c and wait for it.
        ("abde", {"min_cluster_size": 3}, ["a", "b", "d", "e"]),
        ("bcd", {"min_cluster_size": 3}, ["bcd"]),
        ("bcd", {"fusions": {"framework_clusters": False}}, ["b", "c", "d"]),
    ],
)
def test_runs_of_framework_nodes_become_functions(framework, options, wanted):
    assert functions(parse(DIAMOND), framework, **options) == wanted


def test_a_black_listed_node_is_a_function_of_its_own():
    model = parse("""g (float[N,3] x) => (float[N,3] y) {
        [a] p = Tanh (x)
        [b] q = Exp (p)
        [c] noise = RandomNormalLike <scale = 0.0> (q)
        [d] y = Add (q, noise)
    }""")
    model.graph.node[2].attribute[0].f = 1e-20
    assert functions(model, "abcd") == ["ab", "c", "d"]


def test_functions_are_serialised_alike_from_two_empty_stores(tmp_path, monkeypatch):
    onnx.save(parse(DIAMOND), source := tmp_path / "model.onnx")
    files = []
    for name in "12":
        monkeypatch.setenv("GRAPHKILN_STORE", str(tmp_path / name))
        options = {"pin": dict.fromkeys("abd", "framework")}
        files.append(graphkiln.compile(source, tmp_path / f"{name}.kiln", options=options))
    assert files[0].read_bytes() == files[1].read_bytes()


def test_strings_pass_in_and_out_and_between_functions():
    model = parse("""g (string[N] words, int64[N] counts) => (string[N] joined, float[N] half) {
        doubled = StringConcat (words, words)
        more = Add (counts, counts)
        digits = Cast <to = 8> (more)
        joined = StringConcat (doubled, digits)
        number = Cast <to = 1> (digits)
        half = Sqrt (number)
    }""")
    feeds = {"words": np.array(["é", "b c"], object), "counts": np.array([2, 8])}
    check(model, feeds, fallback=True)


def test_sequences_and_maps_pass_in_and_out():
    model = parse(
        """g (seq(float[2]) items, float[1,2] x)
            => (seq(float[2]) longer, seq(map(int64, float)) scores) {
            rectified = Relu (x)
            row = Reshape (rectified, two)
            longer = SequenceInsert (items, row)
            scores = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 9]> (rectified)
        }""",
        domains=["ai.onnx.ml"],
        two=[2],
    )
    feeds = {"items": [normal(2)], "x": np.float32([[-1, 3]])}
    results = build(model, fallback=True).run(feeds)
    assert [item.tolist() for item in results["longer"]] == [normal(2).tolist(), [0, 3]]
    assert results["scores"] == [{4: 0, 9: 3}]


def test_a_map_can_be_an_input():
    model = parse(
        """g (map(string, float) features) => (float[1,2] y) {
            vector = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (features)
            y = Exp (vector)
        }""",
        domains=["ai.onnx.ml"],
    )
    check(model, {"features": {"b": 2.0}}, fallback=True)


def test_a_custom_operator_runs_from_the_library_that_is_named():
    onnxruntime_extensions = pytest.importorskip("onnxruntime_extensions")
    model = parse(
        """g (float[4] x) => (float[4] y) {
            t = Tanh (x)
            negative, positive = ai.onnx.contrib.NegPos (t)
            y = Sub (positive, negative)
        }""",
        domains=["ai.onnx.contrib"],
    )
    options = {"custom_op_libraries": [onnxruntime_extensions.get_library_path()]}
    with build(model, fallback=True, verify=True, options=options) as compiled:
        assert_same(compiled.run({"x": normal(4)}), {"y": abs(np.tanh(normal(4)))})


def test_an_input_of_unknown_rank_runs_in_the_framework_until_it_is_given_a_shape():
    model = parse("g (float[] x) => (float[] y) { y = Tanh (x) }")
    gear = check(model, {"x": normal(2, 3)}, {"x": normal(4)}, fallback=True)
    assert "give its shape" in gear.placements[0].refusals[0]
    assert check(model, {"x": normal(2, 3)}, shapes={"x": [2, -1]}).placements[0].engine == "native"


def test_nodes_of_different_opsets_keep_their_meanings():
    # In the function's opset, the Softmax would take only the last axis.
    text = """g (float[2,3,4] x) => (float[2,3,4] y) { s = Softmax (x)  y = own.Swish (s) }
        <domain: "own", opset_import: ["" : 14]> Swish (a) => (b) { b = HardSwish (a) }"""
    model, x = parse(text, opset=11, domains=["own"]), normal(2, 3, 4)
    with build(model, fallback=True, options={"exclude_engines": ["native", "host"]}) as compiled:
        assert len(compiled.description.functions) == 2
        s = np.exp(x) / np.exp(x).sum(axis=(1, 2), keepdims=True)
        assert_same(compiled.run({"x": x}), {"y": s * (s / 6 + 0.5)})
