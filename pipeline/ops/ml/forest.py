"""Decision trees, with every kind of test reduced to one comparison and its set of outcomes."""

import graphlib
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.graph.dtypes import BOOL, FLOAT32, FLOAT64, DType
from graphkiln.pipeline.ops.registry import require_choice

LESS, EQUAL, GREATER, MISSING = 1, 2, 4, 8

# The outcomes that take the true branch, in the order of ONNX's numbers for the modes.
MODES = {
    "BRANCH_LEQ": LESS | EQUAL,
    "BRANCH_LT": LESS,
    "BRANCH_GTE": GREATER | EQUAL,
    "BRANCH_GT": GREATER,
    "BRANCH_EQ": EQUAL,
    "BRANCH_NEQ": LESS | GREATER | MISSING,
    "BRANCH_MEMBER": EQUAL,
}

Test = tuple[str, int, float]  # A mode, a feature and a threshold.
Vote = tuple[int, float]  # A target and a weight.


def working_type(features: Tensor) -> DType:
    """Training rounds integer features to float32, and so chose the thresholds for those."""
    return FLOAT64 if features.dtype is FLOAT64 else FLOAT32


def records(*columns: Collection[Any]) -> list[Any]:
    if len(set(map(len, columns))) > 1:
        raise Invalid("the attributes that describe its trees differ in length")
    return list(zip(*columns, strict=True))


class _Branch(NamedTuple):
    feature: int
    outcomes: int
    no: int  # A branch's number, or the complement of a leaf's.
    yes: int

    def follow(self, outcome: int) -> int:
        return self.yes if self.outcomes & outcome else self.no


@dataclass(frozen=True)
class Forest:
    roots: Sequence[int]
    branches: Sequence[_Branch]
    thresholds: Sequence[float]
    leaves: Sequence[Sequence[Vote]]

    @classmethod
    def by_numbers(
        cls,
        roots: Sequence[int],
        children: Sequence[tuple[int, int]],
        tests: Sequence[Test],
        missing_is_true: Sequence[int],
        leaves: Sequence[Sequence[Vote]],
        members: Sequence[float] = (),
    ) -> "Forest":
        """`members` holds the set of each test of membership, with a NaN after it."""
        links = [*roots, *(child for pair in children for child in pair)]
        if not all(-len(leaves) <= link < len(children) for link in links):
            raise Invalid("a tree refers to a node that does not exist")
        try:
            graphlib.TopologicalSorter(dict(enumerate(children))).prepare()
        except graphlib.CycleError:
            raise Invalid("a tree has a cycle") from None
        flags = missing_is_true or [0] * len(tests)
        branches = [
            _Branch(feature, MODES.get(mode, 0) | MISSING * bool(flag), no, yes)
            for (mode, feature, _), flag, (yes, no) in zip(tests, flags, children, strict=True)
        ]
        thresholds, values = [threshold for _, _, threshold in tests], iter(members)
        for number, (mode, _, _) in enumerate(tests):
            if mode == "BRANCH_MEMBER":  # It becomes a chain of tests of equality.
                first = branches[number]
                branches[number] = first._replace(outcomes=first.outcomes & MISSING)
                for member in itertools.takewhile(lambda value: not math.isnan(value), values):
                    branches.append(first._replace(no=branches[number].no))
                    thresholds.append(member)
                    branches[number] = branches[number]._replace(no=len(branches) - 1)
        return cls(roots, branches, thresholds, leaves)

    def run(self, x: Tensor, targets: int, aggregate: str) -> list[Tensor]:
        """Return each row's float64 scores, and whether any leaf voted for each."""
        require_choice("aggregate function", aggregate, ("SUM", "AVERAGE", "MIN", "MAX"))
        if not all(0 <= target < targets for leaf in self.leaves for target, _ in leaf):
            raise Invalid(f"a leaf votes for a target that is not among the {targets}")
        features = [branch.feature for branch in self.branches]
        ir.require(min(features, default=0), "a feature's number is negative")
        ir.require(x.shape[1] - 1 - max(features, default=-1), "it has too few features")
        rows, averages = x.cast(working_type(x)).cast(FLOAT64), aggregate == "AVERAGE"
        scores, voted = ir.solve_all(Voting(self, rows, targets, "SUM" if averages else aggregate))
        return [scores / len(self.roots) if averages else scores, voted]


@dataclass(frozen=True)
class NamedTrees:
    """The attributes of the older ensembles, which name a node by its tree and its id."""

    nodes_falsenodeids: Sequence[int]
    nodes_featureids: Sequence[int]
    nodes_modes: Sequence[str]
    nodes_nodeids: Sequence[int]
    nodes_treeids: Sequence[int]
    nodes_truenodeids: Sequence[int]
    nodes_hitrates: Sequence[float] = ()  # A hint about speed.
    nodes_missing_value_tracks_true: Sequence[int] = ()
    nodes_values: Sequence[float] = ()

    def forest(self, *votes: Collection[Any]) -> Forest:
        """The columns of `votes` are a leaf's tree and its id, a target and a weight."""
        sides = self.nodes_truenodeids, self.nodes_falsenodeids
        nodes = records(self.nodes_treeids, self.nodes_nodeids, *sides)
        tests = records(self.nodes_modes, self.nodes_featureids, self.nodes_values)
        if unknown := {mode for mode, _, _ in tests} - {*MODES, "LEAF"}:
            raise Invalid(f"there is no mode {min(unknown)!r}")
        inner = [n for n, (mode, _, _) in enumerate(tests) if mode != "LEAF"]
        ends = [n for n, (mode, _, _) in enumerate(tests) if mode == "LEAF"]
        links = {nodes[n][:2]: link for link, n in enumerate(inner)}
        links |= {nodes[n][:2]: ~link for link, n in enumerate(ends)}
        roots: dict[int, int] = {}
        for tree, node, _, _ in nodes:
            roots.setdefault(tree, links[tree, node])
        leaves: list[list[Vote]] = [[] for _ in ends]
        for tree, node, target, weight in records(*votes):
            if links.get((tree, node), 0) < 0:
                leaves[~links[tree, node]].append((target, weight))
        children = [
            (links.get((tree, yes), len(nodes)), links.get((tree, no), len(nodes)))
            for tree, _, yes, no in (nodes[n] for n in inner)
        ]
        missing = self.nodes_missing_value_tracks_true
        flags = [missing[n] for n in inner] if missing else ()
        branches = [tests[n] for n in inner]
        return Forest.by_numbers([*roots.values()], children, branches, flags, leaves)


@dataclass(frozen=True)
class Voting(ir.Problem):
    """Takes each row down every tree, and combines the votes of the leaves that it reaches."""

    forest: Forest = field(repr=False)
    x: Tensor  # Float64 [rows, features].
    targets: int
    aggregate: str  # SUM, MIN or MAX.

    def results(self) -> list[ir.TensorType]:
        return [(dtype, (self.x.shape[0], self.targets)) for dtype in (FLOAT64, BOOL)]
