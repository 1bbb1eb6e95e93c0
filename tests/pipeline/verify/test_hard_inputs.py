"""Hard inputs, and the differences that are no fault.

A build of a second source, which agrees with the first on noise, stands for a faulty compiler.
"""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.pipeline.formats.onnx.reference.survey import survey_of
from graphkiln.pipeline.formats.reference import Column
from tests.commands import command
from tests.support import normal, parse

ML = ["ai.onnx.ml"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verify(source, built=None, *flags, status=0):
    onnx.save(source, "source.onnx")
    onnx.save(built or source, "built.onnx")
    graphkiln.compile("built.onnx", verify=False, options={"constant_folding": False})
    return command("verify", "built.kiln", "--against=source.onnx", *flags, status=status)


def scalars(**values):
    return {name: np.float32(value) for name, value in values.items()}


FAULTS = {
    "a region of -9999": (  # A sum that is exact to the largest element, not to its own terms.
        "float[2,40] x",
        "y = Identity(x)",
        "m = ReduceMin(x)  s = Mul(m, tiny)  y = Add(x, s)",
        scalars(tiny=1e-6),
    ),
    "a region of zeros": (
        "float[1,2,12,12] x",
        "y = Sign(x)",
        "s = Add(x, tiny)  y = Sign(s)",
        scalars(tiny=1e-20),
    ),
    "constant planes": (
        "float[1,2,9,9] x",
        "a = ReduceMin(x, last)  b = ReduceMax(x, last)  q = Equal(a, b)  y = Where(q, ripple, x)",
        "r = Mul(x, ripple)  a = ReduceMin(r, last)  b = ReduceMax(r, last)"
        "  q = Equal(a, b)  y = Where(q, ripple, x)",
        {"last": np.array([-1]), "ripple": 1 + 1e-6 * normal(9)},
    ),
    "multiples of 41": (
        "float[64] x",
        "q = Div(x, size)  y = Floor(q)",
        "q = Mul(x, inverse)  y = Floor(q)",
        scalars(size=41, inverse=1 / 41),
    ),
    "large integers": (
        "int64[64] x",
        "r = Mod<fmod=1>(x, two)  y = Cast<to=1>(r)",
        "f = Cast<to=1>(x)  y = Mod<fmod=1>(f, pair)",
        {"two": np.array(2), "pair": np.float32(2)},
    ),
    "the values that the model lists": (
        "float[3,2] x",
        "q = Less(x, limit)  y = Cast<to=1>(q)",
        "q = LessOrEqual(x, limit)  y = Cast<to=1>(q)",
        scalars(limit=0.37),
    ),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_that_noise_misses_is_found(kind):
    port, right, wrong, constants = FAULTS[kind]
    source, built = (parse(f"g ({port}) => (y) {{ {x} }}", **constants) for x in (right, wrong))
    for model in source, built:
        model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    refusal = verify(source, built, status=1).err
    assert f"on generated inputs with {kind}" in refusal
    assert verify(source, None, "--json").json["verified"]


def test_a_layer_normalisation_must_find_no_spread_in_a_constant_row():
    head = "g (float[6,96] x) => (float[6,96] y)"
    constants = {"gain": np.ones(96, np.float32), "last": np.array([-1])}
    constants |= scalars(epsilon=1e-5, drift=1 + 2e-7)
    fused = parse(f"{head} {{ y = LayerNormalization(x, gain) }}", **constants)
    rounded_mean = """mean = ReduceMean(x, last)  off = Mul(mean, drift)  d = Sub(x, off)
        squares = Mul(d, d)  v = ReduceMean(squares, last)  safe = Add(v, epsilon)
        root = Sqrt(safe)  y = Div(d, root)"""
    drifting = parse(f"{head} {{ {rounded_mean} }}", **constants)
    assert "large constant rows" in verify(fused, drifting, status=1).err
    # Written out, the source itself rounds the mean, so it cannot object.
    written_out = parse(f"{head} {{ {rounded_mean} }}", **constants | scalars(drift=1))
    verify(written_out, drifting)


@pytest.mark.parametrize(
    "body",
    [
        "l = Log(x)  y = Relu(l)",
        "e = Exp(x)  i = Cast<to=6>(e)  y = Cast<to=1>(i)",
        "c = Conv(x, edges)  n = ReduceL2(c)  y = Div(c, n)",
        "c = Conv(x, w)  f = Flatten<axis=2>(c)  v, i = TopK(f, k)  y = Cast<to=1>(i)",
        "s = Sigmoid(x)  r = Sub(one, s)  y = Log(r)",
        "c = Conv(x, w)  y = Sin(c)",
        "r = Relu(h)  s = Sub(h, r)  h = Cast<to=10>(x)  t = Tanh(s)  y = Cast<to=1>(t)",
    ],
    ids=["domain", "overflow", "cancellation", "ties", "saturation", "periodic", "unsorted half"],
)
def test_a_sound_model_passes_though_hard_inputs_make_it_ill_conditioned(body):
    w = normal(16, 16, 3, 3) / 12
    constants = {"w": w, "edges": w - w.mean((2, 3), keepdims=True), "k": np.array([3])}
    model = parse(f"g (float[1,16,24,24] x) => (y) {{ {body} }}", **constants, **scalars(one=1))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert verify(model, None, "--json").json["verified"]


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_passes_though_outliers_reach_its_state(op, gates):
    state = "h, h" if op == "LSTM" else "h"
    model = parse(
        f"""g (float[2,64,5] x, float[1,64,9] h) => (float[2,1,64,9] y) {{
            y = {op}<hidden_size=9>(x, w, r, , , {state})
        }}""",
        w=normal(1, 9 * gates, 5),
        r=normal(1, 9 * gates, 9),
    )
    assert verify(model, None, "--json").json["verified"]


def test_inputs_that_may_set_a_size_are_never_made_wild():
    model = parse(
        """g (float[4] x, float[4] time, int64[2] size, int64[4] year, float f) => (float[] y) {
            rounded = Cast<to=7>(time)
            total = ReduceSum<keepdims=0>(rounded)
            steps = Range(zero, total, one)
            spread = Expand(x, size)
            age = Sub(year, one)
            ages = Cast<to=1>(age)
            levels = Range(f, f, f)
            y = Add(spread, ages)
        }""",
        zero=np.array(0),
        one=np.array(1),
    )
    assert survey_of(model, onnx.numpy_helper.to_array).steering == {"time", "size", "f"}


def test_each_column_gets_the_categories_that_its_encoder_lists():
    model = parse(
        """g (string[n,2] words, int64[n,1] floor) => (float[n,1,7] y) {
            first = Gather<axis=1>(words, zero)
            second = ai.onnx.ml.ArrayFeatureExtractor(words, one)
            a = ai.onnx.ml.OneHotEncoder<cats_strings=["red", "grün"], zeros=0>(first)
            b = ai.onnx.ml.OneHotEncoder<cats_strings=["S", "M", "L"], zeros=0>(second)
            c = ai.onnx.ml.OneHotEncoder<cats_int64s=[40, 90], zeros=0>(floor)
            y = Concat<axis=2>(a, b, c)
        }""",
        domains=ML,
        zero=np.array([0]),
        one=np.array([1]),
    )
    assert survey_of(model, onnx.numpy_helper.to_array).categories == {
        Column("words", 0): ["red", "grün"],
        Column("words", 1): ["S", "M", "L"],
        Column("floor", 0): [40, 90],
    }
    assert verify(model, None, "--json").json["verified"]


def test_a_feature_that_trees_test_for_equality_is_a_category():
    model = parse(
        """g (float[n,2] x) => (float[n,1] y) {
            y = ai.onnx.ml.TreeEnsembleRegressor<
                n_targets=1, nodes_treeids=[0,0,0,0,0], nodes_nodeids=[0,1,2,3,4],
                nodes_modes=["BRANCH_EQ", "BRANCH_LEQ", "LEAF", "LEAF", "LEAF"],
                nodes_featureids=[1,0,0,0,0], nodes_values=[3.0,0.5,0.0,0.0,0.0],
                nodes_truenodeids=[1,3,0,0,0], nodes_falsenodeids=[2,4,0,0,0],
                target_treeids=[0,0,0], target_nodeids=[2,3,4], target_ids=[0,0,0],
                target_weights=[1.0,2.0,3.0]>(x)
        }""",
        domains=ML,
    )
    survey = survey_of(model, onnx.numpy_helper.to_array)
    assert survey.categories == {Column("x", 1): [3, 4]}
    assert survey.thresholds == {Column("x", 0): [0.5]}


@pytest.mark.parametrize(
    "text",
    [
        "(float[4,12] x) => (float[4,5] v, int64[4,5] i) { v, i = TopK<sorted=0>(x, k) }",
        """(float[40,3] x, float[40,3] other) => (float[5,3] y) {
            v, i = TopK<sorted=0, largest=0, axis=0>(x, k)  y = GatherElements(other, i)
        }""",
        """(float[1,1,3,4] q) => (float[1,1,3,4] y, float[1,1,3,3] s) {
            y, "", "", s = Attention<qk_matmul_output_mode=2>(q, q, q, keep)
        }""",
        """(float16[1,2,3,4] q) => (float16[1,2,3,4] y, float16[1,3,2,3] t) {
            y, "", "", s = Attention<qk_matmul_output_mode=2, is_causal=1>(q, q, q)
            t = Transpose<perm=[0,2,1,3]>(s)
        }""",
    ],
    ids=["top k", "gathered", "masked scores", "causal scores"],
)
def test_what_the_specification_leaves_open_passes(text):
    model = parse(f"g {text}", 23, k=np.array([5]), keep=np.tri(3, dtype=bool))
    assert verify(model, None, "--json").json["difference"] < 2e-3


def test_an_unsorted_top_k_must_still_hold_the_right_elements():
    text = "g (float[4,12] x) => (float[4,5] v) {{ v, i = TopK<sorted=0, largest={}>(x, k) }}"
    verify(*(parse(text.format(n), k=np.array([5])) for n in (1, 0)), status=1)


def test_a_masked_score_hides_no_error_in_the_others():
    text = """g (float[1,1,3,4] q) => (float[1,1,3,3] s) {{
        y, "", "", s = Attention<qk_matmul_output_mode=2, scale={}>(q, q, q, keep)
    }}"""
    keep = np.tri(3, dtype=bool)
    verify(*(parse(text.format(scale), 23, keep=keep) for scale in (0.5, 0.51)), status=1)


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceSum", "ReduceL1"])
def test_a_result_nearer_to_float64_than_the_references_passes(op):
    model = parse(
        f"g (uint8[3,640,640] x) => (float y) {{ f = Cast<to=1>(x)  s = Sub(f, k)"
        f"  y = {op}<keepdims=0>(s) }}",
        **scalars(k=100.3),
    )
    np.savez("in.npz", x=np.full((3, 640, 640), 201, np.uint8))
    verdict = verify(model, None, "--data=in.npz", "--json").json
    assert verdict["difference"] < 2e-4
    assert "against float64" in verdict["measured_on"]


def test_a_result_further_from_float64_than_the_references_does_not():
    text = "g (float[3,640,640] x) => (float y) { m = ReduceMean<keepdims=0>(x)  y = Mul(m, k) }"
    np.savez("in.npz", x=np.full((3, 640, 640), 100.7, np.float32))
    verify(*(parse(text, **scalars(k=k)) for k in (1, 1.05)), "--data=in.npz", status=1)


@pytest.mark.parametrize(("dtype", "side"), [("int8", 56), ("uint8", 12)])
def test_quantized_outputs_may_differ_by_a_code_on_a_near_tie_but_not_all_over(dtype, side):
    def convolution(step):
        return parse(
            f"""g ({dtype}[1,64,{side},{side}] x) => ({dtype}[1,64,{side},{side}] y) {{
                real = DequantizeLinear(x, small, zero)
                filters = DequantizeLinear(w, small)
                sums = Conv(real, filters)
                y = QuantizeLinear(sums, step, zero)
            }}""",
            w=(30 * normal(64, 64, 1, 1)).astype(np.int8),
            zero=np.array(0 if dtype == "int8" else 128, dtype),
            **scalars(small=0.0123, step=step),
        )

    verify(convolution(0.1), convolution(0.1 * (1 + 2e-6)))
    assert "differs in" in verify(convolution(0.1), convolution(0.1003), status=1).err
