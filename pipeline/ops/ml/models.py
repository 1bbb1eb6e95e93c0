"""Linear models and ensembles of trees.

The specification leaves much of a two-class model's output open, so only the forms that exporters
write are compiled, with the meaning that ONNX Runtime gives them.
"""

from collections.abc import Sequence

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor, Unsupported
from graphkiln.pipeline.graph.dtypes import FLOAT32, FLOAT64, INT64, Array
from graphkiln.pipeline.ops.matmul import matmul
from graphkiln.pipeline.ops.ml import DOMAIN
from graphkiln.pipeline.ops.ml.forest import MODES, Forest, NamedTrees, records, working_type
from graphkiln.pipeline.ops.operands import take
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.softmax import softmax

Ints = Sequence[int]
Floats = Sequence[float]


def _transformed(scores: Tensor, transform: str) -> Tensor:
    if transform == "NONE":
        return scores
    if transform not in ("LOGISTIC", "SOFTMAX") or scores.shape[1] == 1:
        raise Unsupported(f"it applies {transform} to {scores.shape[1]} scores")
    return ir.sigmoid(scores) if transform == "LOGISTIC" else softmax(scores)


def _rows(x: Tensor) -> Tensor:
    if x.rank not in (1, 2):
        raise Invalid("its input is neither a vector of features nor a matrix of them")
    return ir.unsqueeze(x, 0) if x.rank == 1 else x


def _named(code: int, names: Sequence[str]) -> str:
    if not 0 <= code < len(names):
        raise Invalid(f"{code} stands for none of {', '.join(names)}")
    return names[code]


def _best_label(scores: Tensor, labels: Ints) -> Tensor:
    is_best = ir.equal(scores, ir.reduce_max(scores, 1, keepdims=True))
    first = ir.reduce_min(ir.where(is_best, ir.arange(len(labels)), len(labels)), 1)
    table = ir.constant([*labels, labels[0]], INT64)  # The last is for scores that are NaN.
    return take(table, 0, first)


def _affine(x: Tensor, coefficients: Floats, intercepts: Floats, targets: int) -> Tensor:
    if targets < 1 or len(coefficients) % targets or len(intercepts) not in (0, targets):
        raise Unsupported(f"its coefficients and intercepts are not those of {targets} targets")
    y = matmul(
        _rows(x).cast(FLOAT32), ir.constant(np.reshape(coefficients, (targets, -1)).T, FLOAT32)
    )
    return y + ir.constant(np.reshape(intercepts, targets), FLOAT32) if intercepts else y


@lowering("LinearRegressor", domain=DOMAIN)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    return _transformed(_affine(x, coefficients, intercepts, targets), post_transform)


@lowering("LinearClassifier", domain=DOMAIN)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    intercepts: Floats = (),
    multi_class: int = 0,  # How it was trained. The transform says how it is run.
    post_transform: str = "NONE",
) -> list[Tensor]:
    if not 1 < len(intercepts) == len(classlabels_ints):
        raise Unsupported("it does not have a score for each class")
    scores = _affine(x, coefficients, intercepts, len(intercepts))
    return [_best_label(scores, classlabels_ints), _transformed(scores, post_transform)]


@lowering("TreeEnsembleRegressor", domain=DOMAIN)
def tree_ensemble_regressor(
    x: Tensor,
    *,
    n_targets: int,
    trees: NamedTrees,
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    aggregate_function: str = "SUM",
    base_values: Floats = (),
    post_transform: str = "NONE",
    target_weights: Floats = (),
) -> Tensor:
    forest = trees.forest(target_treeids, target_nodeids, target_ids, target_weights)
    scores, _ = forest.run(_rows(x), n_targets, aggregate_function)
    return _transformed(_based(scores, base_values).cast(FLOAT32), post_transform)


@lowering("TreeEnsembleClassifier", domain=DOMAIN)
def tree_ensemble_classifier(
    x: Tensor,
    *,
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    trees: NamedTrees,
    base_values: Floats = (),
    class_weights: Floats = (),
    classlabels_int64s: Ints = (),
    post_transform: str = "NONE",
) -> list[Tensor]:
    forest = trees.forest(class_treeids, class_nodeids, class_ids, class_weights)
    if len(classlabels_int64s) > 2:
        sums, voted = forest.run(_rows(x), len(classlabels_int64s), "SUM")
        scores = _based(sums, base_values).cast(working_type(x))
        ranked = scores if base_values else ir.where(voted, scores, -np.inf)
        labels = _best_label(ranked, classlabels_int64s)
        return [labels, _transformed(scores.cast(FLOAT32), post_transform)]
    if len(classlabels_int64s) < 2 or not class_weights:
        raise Unsupported("it has fewer than two classes, or no votes")
    is_chance = min(class_weights) >= 0  # Otherwise the score is a margin.
    transforms = ["NONE"] if is_chance else ["NONE", "LOGISTIC"]
    if any(class_ids) or len(base_values) > 1 or post_transform not in transforms:
        raise Unsupported("it has two classes, and scores them in an unusual way")
    score = _based(forest.run(_rows(x), 1, "SUM")[0], base_values).cast(working_type(x))
    no, yes = (ir.constant(label, INT64) for label in classlabels_int64s)
    labels = ir.reshape(ir.where(score > (0.5 if is_chance else 0), yes, no), score.shape[:1])
    scores = ir.concat([1 - score if is_chance else -score, score], 1)
    return [labels, _transformed(scores.cast(FLOAT32), post_transform)]


def _based(scores: Tensor, base: Floats) -> Tensor:
    return scores + ir.reshape(ir.constant(base, FLOAT64), scores.shape[1:]) if base else scores


@lowering("TreeEnsemble", domain=DOMAIN)
def tree_ensemble(
    x: Tensor,
    *,
    leaf_targetids: Ints,
    leaf_weights: Tensor,
    n_targets: int,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Tensor,
    nodes_splits: Tensor,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: int = 1,
    membership_values: Tensor | None = None,
    nodes_hitrates: Tensor | None = None,  # A hint about speed.
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: int = 0,
) -> Tensor:
    modes = [_named(mode, list(MODES)) for mode in _array(nodes_modes)]
    branches = (nodes_truenodeids, nodes_trueleafs), (nodes_falsenodeids, nodes_falseleafs)
    yes, no = ([~n if is_leaf else n for n, is_leaf in records(*side)] for side in branches)
    forest = Forest.by_numbers(
        tree_roots,
        records(yes, no),
        records(modes, nodes_featureids, _array(nodes_splits)),
        nodes_missing_value_tracks_true,
        [[vote] for vote in records(leaf_targetids, _array(leaf_weights))],
        _array(membership_values).tolist() if membership_values else [],
    )
    scores, _ = forest.run(
        _rows(x), n_targets, _named(aggregate_function, ("AVERAGE", "SUM", "MIN", "MAX"))
    )
    transform = _named(post_transform, ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"))
    return _transformed(scores.cast(x.dtype), transform)


def _array(attribute: Tensor) -> Array:
    array = ir.known(attribute)
    assert array is not None
    return array.ravel()
