import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from graphkiln import GraphKilnError
from tests.ops_harness import model_of
from tests.support import assert_same, build, check, normal, reference

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def ml_model(*nodes, version=3, kind=TensorProto.FLOAT):
    """Each node is an operator and its attributes. All read x, of four features."""
    made = [
        helper.make_node(
            op,
            ["x"],
            [f"y{n}", f"z{n}"][: 1 + ("Classifier" in op)],
            domain="ai.onnx.ml",
            **attributes,
        )
        for n, (op, attributes) in enumerate(nodes)
    ]
    x = helper.make_tensor_value_info("x", kind, ["n", 4])
    outputs = [helper.make_empty_tensor_value_info(name) for node in made for name in node.output]
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", version)]
    graph = helper.make_graph(made, "g", [x], outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def features(rows, missing=False):
    x = normal(rows, 4).round()
    x[normal(rows, 4, seed=1) > (1 if missing else np.inf)] = np.nan
    return {"x": x}


def trees(prefix, targets, weigh=lambda weight: weight):
    """Eleven full trees of up to four levels, of which some are a single leaf."""
    random, rows, votes = np.random.default_rng(0), [], []
    for tree in range(11):
        inner = 2 ** (tree % 4) - 1
        for node in range(2 * inner + 1):
            mode = MODES[random.integers(6)] if node < inner else "LEAF"
            feature, threshold, missing = map(int, random.integers([0, -1, 0], [4, 2, 2]))
            children = (2 * node + 1, 2 * node + 2) if node < inner else (0, 0)
            rows.append((tree, node, mode, feature, float(threshold), missing, *children))
            if node >= inner:
                votes.append((tree, node, int(random.integers(targets)), weigh(random.normal())))
    columns = "treeids nodeids modes featureids values missing_value_tracks_true"
    names = [f"nodes_{name}" for name in f"{columns} truenodeids falsenodeids".split()]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*rows, strict=True), *zip(*votes, strict=True)], strict=True))


def test_features_and_linear_models():
    linear = {"coefficients": normal(12).tolist(), "intercepts": [0.1, 0.2, 0.3]}
    model = ml_model(
        ("Scaler", {"offset": [1.0, 2.0, 3.0, 4.0], "scale": [0.5, 1.0, 2.0, 3.0]}),
        *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Binarizer", {"threshold": 0.5}),
        ("Imputer", {"imputed_value_floats": [5.0, 6.0, 7.0, 8.0], "replaced_value_float": 1.0}),
        ("OneHotEncoder", {"cats_int64s": [2, -1, 0]}),
        *(("FeatureVectorizer", {"inputdimensions": [width]}) for width in (3, 6)),
        ("LinearRegressor", linear | {"targets": 3}),
        ("LinearClassifier", linear | {"classlabels_ints": [7, 8, 9], "post_transform": "SOFTMAX"}),
    )
    check(model, features(200))


@pytest.mark.parametrize("dtype", ["int64", "int32", "float64"])
def test_large_features_are_compared_in_the_type_that_training_saw(dtype):
    def dated(attributes):
        return attributes | {"nodes_values": [20180132 + 2 * v for v in attributes["nodes_values"]]}

    labels = {"classlabels_int64s": [4, 5, 6]}
    model = ml_model(
        ("TreeEnsembleClassifier", dated(trees("class", 3)) | labels),
        ("Scaler", {"offset": [20180132.0], "scale": [0.5]}),
        ("Normalizer", {"norm": "L1"}),
        ("FeatureVectorizer", {"inputdimensions": [4]}),
        kind=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
    )
    check(
        model, {"x": np.random.default_rng(0).integers(20180128, 20180137, (200, 4)).astype(dtype)}
    )


def test_a_regressor_rounds_integer_features_too():
    attributes = trees("target", 2) | {"n_targets": 2}
    attributes["nodes_values"] = [2.0**25 + 4 * value for value in attributes["nodes_values"]]
    node, x = ("TreeEnsembleRegressor", attributes), 2**25 + (4 * normal(200, 4)).astype(np.int64)
    with build(ml_model(node, kind=TensorProto.INT64)) as compiled:  # ONNX Runtime has no such one.
        assert_same(compiled.run({"x": x}), reference(ml_model(node), {"x": np.float32(x)}))


def test_array_feature_extractor():
    model = model_of("float[n,4] x", "y = ai.onnx.ml.ArrayFeatureExtractor(x, [3, 0, 3])")
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    check(model, features(5))


def test_tree_regressors_and_classifiers():
    regressor = trees("target", 3) | {"n_targets": 3, "base_values": [1.0, 2.0, 3.0]}
    many = trees("class", 5) | {"classlabels_int64s": [9, 8, 7, 6, 5]}
    two = {"classlabels_int64s": [3, 4]}
    classifiers = [
        many,
        many | {"post_transform": "SOFTMAX", "base_values": normal(5).tolist()},
        two | trees("class", 1, lambda weight: abs(weight) / 16),
        two | trees("class", 1) | {"post_transform": "LOGISTIC", "base_values": [0.3]},
    ]
    model = ml_model(
        *(
            ("TreeEnsembleRegressor", regressor | {"aggregate_function": function})
            for function in ("SUM", "AVERAGE", "MIN", "MAX")
        ),
        *zip(itertools.repeat("TreeEnsembleClassifier"), classifiers),
    )
    check(model, features(1), features(300, missing=True))


def test_tree_ensemble_with_sets():
    tensor = numpy_helper.from_array
    attributes = {
        "n_targets": 2,
        "tree_roots": [0],
        "nodes_modes": tensor(np.uint8([6, 1, 6])),
        "nodes_featureids": [0, 1, 2],
        "nodes_splits": tensor(np.float32([0, 0.5, 0])),
        "membership_values": tensor(np.float32([-1, 1, np.nan, 0, 2, -2, np.nan])),
        "nodes_truenodeids": [1, 0, 2],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 3],
        "nodes_falseleafs": [0, 1, 1],
        "leaf_targetids": [0, 1, 0, 1],
        "leaf_weights": tensor(np.float32([1, 10, 100, 1000])),
    }
    check(ml_model(("TreeEnsemble", attributes), version=5), features(100, missing=True))


@pytest.mark.parametrize(("child", "message"), [(0, "cycle"), (99, "does not exist")])
def test_a_malformed_tree_is_refused(child, message):
    attributes = trees("target", 1) | {"n_targets": 1}
    attributes["nodes_truenodeids"] = [child] * len(attributes["nodes_modes"])
    with pytest.raises(GraphKilnError, match=message):
        build(ml_model(("TreeEnsembleRegressor", attributes)))
