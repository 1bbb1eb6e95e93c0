"""Which of a problem's candidates a build takes: the forced one, the bank's, or the cheapest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from graphkiln.pipeline.bank import Record, best
from graphkiln.pipeline.codegen.ir import Problem, Tensor
from graphkiln.pipeline.codegen.ir.packed import weights_of
from graphkiln.pipeline.codegen.ir.trace import Step, current_trace
from graphkiln.pipeline.engines.cpu.kernels.candidates import Accuracy, Candidate
from graphkiln.pipeline.engines.cpu.kernels.gemm.call import PackedColumns
from graphkiln.pipeline.graph.model import Node
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.pipeline.ops.products import FloatLinear

_Matrix = frozenset[Weight]  # Those that it is made of.


@dataclass(frozen=True)
class Decision:
    problem: str
    chosen: str
    offered: Sequence[str]  # What a tuner may choose, from the cheapest.
    within: Sequence[str]  # The problems whose candidates have stated this one.
    node: Node
    steps: list[Step]  # What the chosen candidate has made.


@dataclass
class Chooser:
    """It serves one build."""

    forced: Mapping[str, str] = field(default_factory=dict)
    banked: Mapping[str, Sequence[Record]] = field(default_factory=dict)
    is_strict: bool = False  # The build has a limit that was met with the cost model's methods.
    decisions: list[Decision] = field(default_factory=list)
    _from_bank: dict[str, str] = field(default_factory=dict)
    _open: list[str] = field(default_factory=list)
    _looked_up: set[_Matrix] = field(default_factory=set)  # Embeddings' matrices so far,
    _multiplied: dict[_Matrix, str] = field(default_factory=dict)  # and tuned products' methods.

    def solve(self, problem: Problem, key: str, candidates: Sequence[Candidate]) -> list[Tensor]:
        offered = {str(each.choice): each for each in self._permitted(problem, candidates)}
        chosen, trace = self._choose(key, list(offered)), current_trace()
        decision = Decision(key, chosen, list(offered), tuple(self._open), trace.node, [])
        self.decisions.append(decision)
        if isinstance(problem, FloatLinear) and chosen != decision.offered[0]:
            self._multiplied[weights_of(problem.parts[0].weights)] = offered[chosen].choice.name
        self._open.append(key)
        start = len(trace.steps)
        try:
            made = offered[chosen].lower()
        finally:
            self._open.pop()
        decision.steps.extend(trace.steps[start:])
        return [made] if isinstance(made, Tensor) else list(made)

    @property
    def choices(self) -> dict[str, str]:
        """What has to be forced for a build without a bank to decide alike."""
        unusual = {d.problem: d.chosen for d in self.decisions if d.chosen != d.offered[0]}
        return dict(sorted({**unusual, **self.forced}.items()))

    def notes(self) -> Iterator[str]:
        taken = {(decision.problem, decision.chosen) for decision in self.decisions}
        if idle := [pair for pair in self.forced.items() if pair not in taken]:
            more = f", like {len(idle) - 1} more" if idle[1:] else ""
            yield (
                f"In kernel_choices, {idle[0][1]!r} has no effect{more}: the model lacks its "
                "problem, or it is no candidate that this target and accuracy allow."
            )

    def _choose(self, key: str, offered: Sequence[str]) -> str:
        """Problems with one key may have other candidates. They share a choice, as in a replay."""
        if record := best(each for each in self.banked.get(key, ()) if each.choice in offered):
            self._from_bank.setdefault(key, record.choice)
        wanted = self.forced.get(key) or self._from_bank.get(key, "")
        return wanted if wanted in offered else offered[0]

    def _permitted(self, problem: Problem, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return the cheapest candidate, and then those that are accurate enough to replace it."""
        usual, *_ = ranked = sorted(candidates, key=lambda candidate: candidate.cost)
        allowed = {Accuracy.PLAIN} if self.is_strict else {Accuracy.PLAIN, Accuracy.GUARDED}
        # An embedding and its product share one copy of their matrix only if they pack it alike.
        if isinstance(problem, PackedColumns):
            self._looked_up.add(matrix := weights_of(problem.matrix))
            method = self._multiplied.get(matrix)
            return [next((c for c in ranked if c.choice.name == method), usual)]
        if (
            isinstance(problem, FloatLinear)
            and weights_of(problem.parts[0].weights) in self._looked_up
        ):
            allowed = set()
        return [c for c in ranked if c.accuracy in allowed or _differ_in_blocks(c, usual)]


def _differ_in_blocks(one: Candidate, other: Candidate) -> bool:
    return (one.choice.name, one.cost) == (other.choice.name, other.cost)
