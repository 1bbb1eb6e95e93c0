"""Asks for a search's trials, in batches, and puts their results together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphkiln.pipeline.request.options import FIRST_READERS
from graphkiln.pipeline.request.request import Request
from graphkiln.pipeline.search.cases import Part, total_error
from graphkiln.pipeline.search.nodes import Narrowable
from graphkiln.pipeline.search.planner import WIDE, Layer, Plan
from graphkiln.pipeline.search.variants import Json, with_ranges
from graphkiln.pipeline.trials import Trial, Trials
from graphkiln.store import Key, Store

_PLAN_OPTIONS = (
    "node_precisions",
    "op_precisions",
    "activation_ranges",
    "calibrate",
    "calibration",
    "reduce_range",
)
_NOT_FOR_TRIALS = ("dump", "check_overflow", "max_memory", "search_report")
_HOST = {"target": "host"}
_PIECES = 4  # Of one measurement. Each loads the models again.
_RUNS_PER_PIECE, _MOST_PIECES = 16, 32  # Much data is cut into more.


@dataclass(frozen=True)
class Rows:
    """Rows of the data, in groups that one run each can take. With no group, it cannot be cut."""

    inputs: Sequence[str] = ()
    groups: Sequence[Sequence[int]] = ()
    firsts: Sequence[int] = ()  # For each row of the data, the first that equals it.

    @property
    def distinct(self) -> set[int]:
        return {self.firsts[row] for group in self.groups for row in group}

    @property
    def count(self) -> int:
        return sum(map(len, self.groups))

    @property
    def whole(self) -> Part:
        return Part(self.inputs, [row for group in self.groups for row in group])

    def only(self, groups: Sequence[Sequence[int]]) -> "Rows":
        return replace(self, groups=groups)

    def without_repeats(self) -> "Rows":
        """Drop the groups that hold no new row. The others stay whole, as a run takes them."""
        return self.only([g for g in self.groups if any(self.firsts[row] == row for row in g)])

    def pieces(self) -> list["Rows"]:
        wanted = min(_PIECES * (1 + len(self.groups) // (_PIECES * _RUNS_PER_PIECE)), _MOST_PIECES)
        count = min(len(self.groups), wanted)
        return [self.only(self.groups[start::count]) for start in range(count)] or [self]


@dataclass
class Tried:
    plan: Plan
    error: float
    worst: Rows = field(default_factory=Rows)  # Where the error was largest, from the worst.
    ms: float = 0.0
    proof: float | None = None  # The error on the rows that the search did not see.
    is_refuted: bool = False

    def meets(self, limit: float) -> bool:
        return self.error <= limit and not self.is_refuted


class Lab:
    """Builds and runs variants of a request, for a target that this machine runs."""

    def __init__(self, request: Request, target: str, by_row: bool, trials: Trials) -> None:
        self.trials = trials
        self.nodes: Sequence[Narrowable] = ()  # Those that plans decide on.
        self.for_int8: Json = {}  # Options that a plan gets if it has int8 nodes.
        self._request, self._target, self._by_row = request, target, by_row
        self._ranges: Key | None = None
        # Trials know nothing that changes no result, so that other searches can share them.
        read = FIRST_READERS.keys() - _NOT_FOR_TRIALS
        own = {name: value for name, value in request.options.items() if name in read}
        self._options: Json = own | {"target": target, "search": False}
        # As `auto` leaves unnamed nodes wide, its empty plan and the wide model are one build.
        dropped = _PLAN_OPTIONS if own.get("precision") == "auto" else (*_PLAN_OPTIONS, "precision")
        self._wide = {name: v for name, v in self._options.items() if name not in dropped}

    def list_nodes(self) -> list[Narrowable]:
        trial = _trial("nodes:list_nodes", wide=self._anywhere(), asked=self._options | _HOST)
        return [Narrowable(**facts) for facts in self.trials.run([trial])[0].value]

    def survey(self, beside: Sequence[Trial]) -> Rows | None:
        """Return all the data's rows, or None if the model's outputs are random."""
        [found] = self._run([self._here("survey_data", by_row=self._by_row)], beside)
        rows, step = range(found["rows"]), found["step"]
        groups = [list(rows[start : start + step]) for start in rows[::step]]
        return None if found["is_random"] else Rows(found["inputs"], groups, found["firsts"])

    def calibrate(self, names: Sequence[str], rows: Rows, beside: Sequence[Trial] = ()) -> None:
        """Measure the ranges that int8 nodes have from now on."""
        files = self._request.options.get("calibration", {})
        arguments = {"wide": self._anywhere(), "names": names, "part": rows.whole, "files": files}
        [self._ranges] = self._run([_trial("measurements:calibrate", **arguments)], beside)

    def building(self, plan: Plan) -> Trial:
        return _trial("measurements:build_variant", variant=self._variant(plan))

    def building_probe(self, plan: Plan) -> Trial:
        return _trial("measurements:build_probe", variant=self._probe(plan))

    def timing(self, plans: Sequence[Plan], rows: Rows) -> Trial:
        arguments = {"variants": list(map(self._variant, plans)), "part": rows.whole}
        return replace(self._here("time_variants", **arguments), timed=True)

    def measuring(self, plans: Sequence[Plan], rows: Rows, every_size: bool) -> list[Trial]:
        """With no plan these only run the wide model, which later ones then need not."""
        variants = list(map(self._variant, plans))
        settings = {"variants": variants, "by_row": self._by_row, "every_size": every_size}
        return [self._here("measure_errors", part=each.whole, **settings) for each in rows.pieces()]

    def measure(
        self, plans: Sequence[Plan], rows: Rows, every_size: bool, beside: Sequence[Trial] = ()
    ) -> list[Tried]:
        """Build the plans and find their errors. `every_size` runs each batch size that fits."""
        self._run(list(map(self.building, plans)))
        by_plan = zip(*self._run(self.measuring(plans, rows, every_size), beside), strict=True)
        return [
            Tried(plan, total_error(scores), rows.only(_worst_groups(rows.pieces(), scores)))
            for plan, scores in zip(plans, by_plan, strict=True)
        ]

    def errors_alone(self, plan: Plan, layers: Sequence[Layer], rows: Rows) -> list[float]:
        """Return each layer's error when it alone is as narrow as in the plan."""
        self._run([self.building_probe(plan)])
        settings = {"variant": self._probe(plan), "part": rows.whole, "by_row": self._by_row}
        nodes, size = [layer.nodes for layer in layers], -(-len(layers) // _PIECES)
        trials = [
            _trial(
                "measurements:measure_alone", self._target, layers=nodes[n : n + size], **settings
            )
            for n in range(0, len(nodes), size)
        ]
        return [error for errors in self._run(trials) for error in errors]

    def options_for(self, plan: Plan, store: Store) -> Json:
        """Return the options that say a plan, in place of the request's own."""
        return with_ranges(self._changes(plan), self._ranges_for(plan), store)

    def _changes(self, plan: Plan) -> Json:
        chosen = {node: plan.get(node.name, WIDE) for node in self.nodes}
        changed = {node.name: kind for node, kind in chosen.items() if kind != node.precision}
        changes = {"node_precisions": self._options.get("node_precisions", {}) | changed}
        if ranges := self._options.get("activation_ranges"):
            changes["activation_ranges"] = ranges
        return changes | (self.for_int8 if "int8" in plan.values() else {})

    def _ranges_for(self, plan: Plan) -> tuple[Key, list[str]] | None:
        """Name the calibration, and the nodes that the plan leaves no use for it."""
        unused = [node.name for node in self.nodes if plan.get(node.name) != "int8"]
        return (self._ranges, unused) if self._ranges and "int8" in plan.values() else None

    def _variant(self, plan: Plan) -> Json:
        return self._with(self._options | self._changes(plan), self._ranges_for(plan))

    def _probe(self, plan: Plan) -> Json:
        given = self._options.get("activation_ranges", {})
        ranges = {name: entry for name, entry in given.items() if plan.get(name) == "int8"}
        options = self._wide | {"node_precisions": plan, "activation_ranges": ranges}
        options |= self.for_int8 if "int8" in plan.values() else {}
        return self._with(options, self._ranges_for(plan))

    def _anywhere(self) -> Json:
        """The wide model, for a trial that serves every target and every tolerance."""
        options = {name: v for name, v in self._wide.items() if name != "precision"} | _HOST
        return {"request": Request(self._request.source, options, self._request.data).as_argument}

    def _with(self, options: Mapping[str, Any], ranges: object = None) -> Json:
        request = replace(self._request, options=options, tolerance=None)
        return {"request": request.as_argument, "ranges": ranges}

    def _here(self, function: str, **arguments: Any) -> Trial:
        wide = self._with(self._wide)
        return _trial(f"measurements:{function}", self._target, wide=wide, **arguments)

    def _run(self, trials: Sequence[Trial], beside: Sequence[Trial] = ()) -> list[Any]:
        """What runs `beside` the trials fills idle slots. Its results wait in the store."""
        results = self.trials.run([*trials[:1], *beside, *trials[1:]])  # The long ones start first.
        return [result.value for result in (*results[:1], *results[1 + len(beside) :])]


def _trial(function: str, target: str | None = None, **arguments: Any) -> Trial:
    return Trial(f"{__package__}.{function}", arguments, target=target)


def _worst_groups(pieces: Sequence[Rows], scores: Sequence[Json]) -> list[Sequence[int]]:
    """Return the group of rows that is worst in each piece, the worst of them first."""
    ranked = sorted(zip(pieces, scores, strict=True), key=lambda pair: -pair[1]["worst"])
    # Only the last group of all may be shorter than the first.
    return [
        piece.groups[score["worst_row"] // len(piece.groups[0])]
        for piece, score in ranked
        if piece.groups
    ]
