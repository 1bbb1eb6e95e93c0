"""The tables and the call of forest.h."""

from itertools import accumulate

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import CName, Field, Operand, Out, Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.graph.dtypes import FLOAT64, INT32, INT64, Array
from graphkiln.pipeline.ops.ml.forest import EQUAL, GREATER, LESS, MISSING, Forest, Voting

_NODE = np.dtype([("threshold", "f8"), ("feature", "i8"), ("next", "i4", 4)])  # kiln_tree_node
_OUTCOMES = LESS, EQUAL, MISSING, GREATER  # In the order of its `next`.
_AGGREGATES = {"SUM": CName("KILN_SUM"), "MIN": CName("KILN_LEAST"), "MAX": CName("KILN_MOST")}


def forest(problem: Voting, settings: Settings) -> list[Tensor]:
    trees, (rows, features) = problem.forest, problem.x.shape
    votes = [vote for leaf in trees.leaves for vote in leaf]
    operands = [
        Operand("x", problem.x),
        Operand("roots", ir.constant(trees.roots, INT32)),
        Operand("nodes", ir.constant(_nodes(trees), INT64)),
        Operand("vote_starts", ir.constant([0, *accumulate(map(len, trees.leaves))], INT32)),
        Operand("vote_targets", ir.constant([target for target, _ in votes], INT32)),
        Operand("vote_weights", ir.constant([weight for _, weight in votes], FLOAT64)),
    ]
    fields: dict[str, Field] = {"rows": rows, "features": features, "targets": problem.targets}
    fields |= {"trees": len(trees.roots), "leaves": len(trees.leaves)}
    fields["aggregate"] = _AGGREGATES[problem.aggregate]
    scores, voted = problem.results()
    return ir.call("forest", operands, [Out("scores", *scores), Out("voted", *voted)], fields)


def _nodes(trees: Forest) -> Array:
    leaves = [(0.0, 0, [number] * len(_OUTCOMES)) for number in range(-len(trees.leaves), 0)]
    branches = [
        (threshold, branch.feature, [*map(branch.follow, _OUTCOMES)])
        for branch, threshold in zip(trees.branches, trees.thresholds, strict=True)
    ]
    return np.array(leaves + branches, _NODE).view(np.int64)
