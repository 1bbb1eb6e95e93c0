"""The tables and the call of forest.h."""

from itertools import accumulate

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import CName, Field, Operand, Out, Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.graph.dtypes import FLOAT64, INT32
from graphkiln.pipeline.ops.ml.forest import Voting

_AGGREGATES = {"SUM": CName("KILN_SUM"), "MIN": CName("KILN_LEAST"), "MAX": CName("KILN_MOST")}


def forest(problem: Voting, settings: Settings) -> list[Tensor]:
    trees, (rows, features) = problem.forest, problem.x.shape
    votes = [vote for leaf in trees.leaves for vote in leaf]
    branches = [(each.feature, each.outcomes, each.no, each.yes) for each in trees.branches]
    operands = [
        Operand("x", problem.x),
        Operand("roots", ir.constant(trees.roots, INT32)),
        Operand("branches", ir.constant(branches, INT32)),
        Operand("thresholds", ir.constant(trees.thresholds, FLOAT64)),
        Operand("vote_starts", ir.constant([0, *accumulate(map(len, trees.leaves))], INT32)),
        Operand("vote_targets", ir.constant([target for target, _ in votes], INT32)),
        Operand("vote_weights", ir.constant([weight for _, weight in votes], FLOAT64)),
    ]
    fields: dict[str, Field] = {"rows": rows, "features": features, "targets": problem.targets}
    fields |= {"trees": len(trees.roots), "aggregate": _AGGREGATES[problem.aggregate]}
    scores, voted = problem.results()
    return ir.call("forest", operands, [Out("scores", *scores), Out("voted", *voted)], fields)
