"""Strings and maps that cross a model's ports as numbers."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.runtime.container import CODED_PORTS, Container
from graphkiln.runtime.errors import InputError
from tests.support import build, normal, parse, reference

WORDS = np.array([["a", "é"], ["?", "b"], ["new", ""], ["b", "other"]] * 3, object)
SHORT_VALUES = "values_tensor = int16[1] {4}, default_tensor = int16[1] {2}"
PIPELINE = """g (string[n, 2] s, float[n, 1] x) => (string[n] label, seq(map(string, float)) p) {
    blank = Constant<value = string[1] {""}>() filler = Constant<value = string[1] {"b"}>()
    is_blank = Equal(s, blank) filled = Where(is_blank, filler, s)
    left, right = Split<axis = 1, num_outputs = 2>(filled)
    hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["b", "a", "?"]>(left) flat = Flatten(hot)
    rank = ai.onnx.ml.LabelEncoder<keys_strings = ["é", "b"], values_floats = [2.0, 3.0],
        default_float = -1.0>(right)
    row = Concat<axis = 1>(flat, rank, x)
    label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["yes", "no"],
        coefficients = [1.0, -2.0, 0.5, 0.3, 1.0, -1.0, 2.0, -0.5, -0.3, -1.0],
        intercepts = [0.1, -0.1], post_transform = "SOFTMAX">(row)
    p = ai.onnx.ml.ZipMap<classlabels_strings = ["yes", "no"]>(scores) }"""


def classical(text, **constants):
    model = parse(text, **constants)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 4))
    return model


def assert_alike(got, wanted):
    assert list(got) == list(wanted)
    for have, want in zip(got.values(), wanted.values(), strict=True):
        if isinstance(want, list):
            assert [[*row] for row in have] == [[*row] for row in want]
            assert have == [pytest.approx(row, abs=1e-6) for row in want]
        else:
            np.testing.assert_array_equal(have, want, strict=True)


def test_a_pipeline_with_strings_and_maps_needs_no_framework():
    model = classical(PIPELINE)
    with build(model, verify=True) as built:
        assert [(p.dtype, p.shape) for p in (built.inputs[0], *built.outputs)] == [
            ("string", ("n", 2)),
            ("string", ("n",)),
            ("seq(map(string,tensor(float)))", None),
        ]
        for rows in (1, 3, 12):
            feeds = {"s": WORDS[:rows], "x": normal(rows, 1)}
            wanted = reference(model, feeds)
            as_text = WORDS[:rows].astype(str)
            for words in (WORDS[:rows], as_text, as_text.tolist(), np.char.encode(as_text)):
                assert_alike(built.run(feeds | {"s": words}), wanted)
        assert built.run({"s": WORDS[:0], "x": normal(0, 1)})["p"] == []
        for bad in (np.ones((12, 2)), np.full((12, 2), None), WORDS[:, :1]):
            with pytest.raises(InputError, match="'s'"):
                built.run(feeds | {"s": bad})


@pytest.mark.parametrize("weight", [0.7, -0.7])
def test_two_classes_of_trees_keep_their_names(weight):
    model = classical(
        f"""g (float[n, 1] x) => (string[n] label, seq(map(int64, float)) p) {{
        label, scores = ai.onnx.ml.TreeEnsembleClassifier<classlabels_strings = ["on", "off"],
            nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
            nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0],
            nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], class_ids = [0, 0],
            class_treeids = [0, 0], class_nodeids = [1, 2], class_weights = [{weight}, 0.2]>(x)
        p = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 8]>(scores) }}"""
    )
    feeds = {"x": np.float32([[-1], [1]])}
    with build(model) as built:
        assert_alike(built.run(feeds), reference(model, feeds))


def test_integer_keys_are_looked_up_in_a_table():
    model = classical(
        """g (int64[n] x) => (int64[n] y, string[n] z) {
        y = ai.onnx.ml.LabelEncoder<keys_int64s = [5, -3, 9], values_int64s = [1, 2, 3]>(x)
        z = ai.onnx.ml.LabelEncoder<keys_int64s = [0, 9], values_strings = ["", "nine"]>(x) }"""
    )
    feeds = {"x": np.array([*range(-5, 12), 2**63 - 1, -(2**63), 2**32 + 5])}
    with build(model) as built:
        assert_alike(built.run(feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("string", "y = Identity(s)"),
        ("string", "y = StringConcat(s, s)"),
        ("int16", f'y = ai.onnx.ml.LabelEncoder<keys_strings = ["a"], {SHORT_VALUES}>(s)'),
        ("bool", "t = Transpose(s) y = Equal(s, t)"),
    ],
)
def test_strings_whose_text_matters_stay_with_the_framework(kind, body):
    model = classical(f"g (string[2, 2] s) => ({kind}[2, 2] y) {{ {body} }}")
    with build(model, fallback=True) as built:
        assert not built.inputs[0].coding
        assert_alike(built.run({"s": WORDS[:2]}), reference(model, {"s": WORDS[:2]}))


@pytest.mark.parametrize("weights", ["off", "own"])
def test_an_older_runtime_is_told_to_refuse_such_a_file(tmp_path, weights):
    onnx.save(classical(PIPELINE), source := tmp_path / "m.onnx")
    path = graphkiln.compile(source, tmp_path / "m.kiln", options={"external_weights": weights})
    with Container(path) as container:
        assert container.features & CODED_PORTS
