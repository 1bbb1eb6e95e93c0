"""`precision: auto`: the fastest plan that is found on some rows, and proven on the others."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from graphkiln.pipeline.engines.cpu.kernels.amx.splitting import takes_three_products
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.request.metrics import Metric
from graphkiln.pipeline.request.search_report import PlannedLayer, SearchReport, TriedPlan
from graphkiln.pipeline.search.descent import descend, rank
from graphkiln.pipeline.search.lab import Lab, Rows, Tried
from graphkiln.pipeline.search.layers import Profile, group_layers, total_ms
from graphkiln.pipeline.search.planner import LEAST_GAIN, NARROWING, WIDE, Layer, Plan, safer_for
from graphkiln.pipeline.search.stand_ins import multiplies_bf16
from graphkiln.runtime.errors import RequestError

LEAST_ROWS = 8

_FEW_ROWS = 32
_SEARCH_ROWS = range(16, 257)  # A quarter of the data within these bounds, and at most half.
# Shares of the tolerance. The worst of many rows is worse than the worst of a few, and verification
# compares with the source, which rounds a little differently from our own fp32.
_SEARCH_MARGIN, _PROOF_MARGIN = 0.7, 0.95
_RETREAT = 0.9  # After a failed proof it aims this far under what would just have passed.
_LONGEST_RETREAT = 0.25  # A gross failure tells of one precision's weakness, not of the others'.
_MOST_DESCENTS = 3  # Further proofs are of the plans at hand.
_AMPLE = 0.25  # An error under this share of the limit is not worth ranking layers for.
_SAME_SPEED = 0.03  # Of plans this close, the more accurate wins.
_RANKING_MS = 8000  # About what the runs that rank one precision's layers may take in fp32.


class AutoSearch:
    def __init__(
        self, lab: Lab, target: Target, tolerance: float, metric: Metric, seconds: float
    ) -> None:
        self._lab, self._tolerance, self._metric, self._seconds = lab, tolerance, metric, seconds
        kinds = (kind for kind in NARROWING[1:] if kind != "bf16x3" or takes_three_products(target))
        self._starts = {kind: self._start(kind, target) for kind in kinds}
        # The others seldom gain, and are measured only once their times show that they do.
        self._likely = ["bf16", "int8"] if multiplies_bf16(target) else ["int8"]
        self._search_rows = self._proof_rows = Rows()
        self._layers: list[Layer] = []
        self._ms: dict[str, float] = {}  # Of the wide model and of each start.
        self._tried: list[Tried] = []
        self._notes: list[str] = []

    def run(self) -> tuple[Plan, SearchReport]:
        self._prepare()
        limit, chosen = _SEARCH_MARGIN * self._tolerance, None
        for attempt in itertools.count():  # Each refutes one more plan, or is the last.
            if attempt < _MOST_DESCENTS:
                self._refine(limit)
            chosen = self._fastest(limit)
            if chosen is None or self._prove(chosen):
                break
            assert chosen.proof
            passing = _PROOF_MARGIN * self._tolerance / chosen.proof
            limit = chosen.error * max(_RETREAT * passing, _LONGEST_RETREAT)
        return chosen.plan if chosen else {}, self._report(chosen)

    def _start(self, kind: str, target: Target) -> Plan:
        """Return the plan that narrows all it can. Products without weights gain only by bf16."""
        rest = (kind if kind != "int8" else "bf16") if multiplies_bf16(target) else WIDE
        kinds = {node: kind if node.weights else rest for node in self._lab.nodes}
        return {node.name: kind for node, kind in kinds.items() if node.is_changed_by(kind)}

    def _prepare(self) -> None:
        """Build, time and measure the starts, in an order that keeps two slots busy."""
        lab, starts = self._lab, self._starts
        if not any(starts.values()):
            return
        self._split(lab.survey(beside=[lab.building(starts["bf16"])]))
        integers = {name: kind for name, kind in starts["int8"].items() if kind == "int8"}
        floats = [lab.building(plan) for kind, plan in starts.items() if kind != "int8"]
        exact = lab.measuring([], self._search_rows, every_size=False)
        lab.calibrate(list(integers), self._search_rows, beside=[*floats, *exact])
        lab.trials.run([lab.building(starts["int8"]), lab.building_probe(integers)])
        race = lab.timing([{}, *starts.values()], self._timed_rows)
        first = lab.measure([starts[k] for k in self._likely], self._search_rows, False, [race])
        profiles = dict(zip([WIDE, *starts], lab.trials.run([race])[0].value, strict=True))
        self._layers = group_layers([node.name for node in lab.nodes], starts, profiles)
        self._ms = {kind: total_ms(profile) for kind, profile in profiles.items()}
        self._add(first, [self._ms[kind] for kind in self._likely])

    def _split(self, rows: Rows | None) -> None:
        """Take the search's rows from all over the data, which may be sorted."""
        if rows is None:
            raise RequestError(
                "The model's outputs are random, so precision auto cannot measure an error.",
                "Export it after PyTorch's eval(), or give --data that turns its noise off.",
            )
        groups, distinct = rows.without_repeats().groups, len(rows.distinct)
        noun = "distinct row" if distinct < rows.count else "row"
        if distinct < LEAST_ROWS or len(groups) < 2:
            runs = "that the model takes in one run" if distinct >= LEAST_ROWS else "in all"
            raise RequestError(
                f"There is too little data for precision auto: {max(distinct, 1)} "
                f"{noun}{'s' * (distinct > 1)} {runs}. "
                "It proves on other rows than it searches on.",
                f"Give --data with at least {LEAST_ROWS} rows along axis 0 that differ, and two "
                f"runs' worth. {2 * _FEW_ROWS} or more are better.",
            )
        wanted = min(max(distinct // 4, _SEARCH_ROWS[0]), _SEARCH_ROWS[-1]) / len(groups[0])
        count = min(math.ceil(wanted), len(groups) // 2)
        picked = {number * len(groups) // count for number in range(count)}
        self._search_rows = rows.only([groups[number] for number in sorted(picked)])
        self._proof_rows = rows.only([g for n, g in enumerate(groups) if n not in picked])
        if distinct < _FEW_ROWS:
            self._notes.append(
                f"{distinct} {noun}s are little data: other inputs may well exceed the tolerance."
            )

    def _refine(self, limit: float) -> None:
        """Look for faster plans within the limit than those that were tried."""
        if not (self._tried and self._has_time()):
            return
        bf16 = self._tried_start("bf16")
        if not (bf16 and bf16.meets(limit)):  # Otherwise nothing finer can be faster.
            kinds = [k for k in self._starts if self._gains(k) and not self._tried_start(k)]
            plans = [self._starts[kind] for kind in kinds]
            found = self._lab.measure(plans, self._search_rows, False) if plans else []
            self._add(found, [self._ms[kind] for kind in kinds])
        for kind, plan in self._starts.items():
            if (start := self._tried_start(kind)) and self._gains(kind):
                own = {name: kind for name in plan if plan[name] == kind}
                rows = None if start.meets(_AMPLE * limit) else self._ranking_rows(start)
                error = start.error or (math.inf if start.is_refuted else 0)
                rank(self._lab, self._layers, own, error, rows, self._metric)
        for plans in descend(self._layers, self._tried, limit, self._metric):
            if not self._has_time():
                return
            self._try(plans)
        # Other inputs will be harder than these, so take what accuracy is almost free.
        best = self._fastest(limit)
        if best and not best.meets(_AMPLE * limit) and self._has_time():
            safer = safer_for(_SAME_SPEED / 2, best.plan, self._layers)
            if safer and all(safer != each.plan for each in self._tried):
                self._try([safer])

    def _try(self, plans: Sequence[Plan]) -> None:
        """Times of different races are compared through a start, which runs in them all."""
        anchor = min(self._starts, key=self._ms.__getitem__)
        race = self._lab.timing([self._starts[anchor], *plans], self._timed_rows)
        found = self._lab.measure(plans, self._search_rows, False, [race])
        profiles: list[Profile] = self._lab.trials.run([race])[0].value
        scale = self._ms[anchor] / (total_ms(profiles[0]) or 1)
        self._add(found, [scale * total_ms(profile) for profile in profiles[1:]])

    def _add(self, found: Sequence[Tried], times: Sequence[float]) -> None:
        for tried, ms in zip(found, times, strict=True):
            tried.ms = ms
            if all(tried.plan != other.plan for other in self._tried):
                self._tried.append(tried)

    def _fastest(self, limit: float) -> Tried | None:
        fitting = [each for each in self._tried if each.meets(limit) and self._pays(each.ms)]
        least = min((each.ms for each in fitting), default=0)
        close = [each for each in fitting if each.ms <= (1 + _SAME_SPEED) * least]
        return min(close, key=lambda each: each.error, default=None)

    def _prove(self, tried: Tried) -> bool:
        tried.proof = self._lab.measure([tried.plan], self._proof_rows, every_size=True)[0].error
        tried.is_refuted = tried.proof > _PROOF_MARGIN * self._tolerance
        return not tried.is_refuted

    def _tried_start(self, kind: str) -> Tried | None:
        return next((each for each in self._tried if each.plan == self._starts[kind]), None)

    def _pays(self, ms: float) -> bool:
        return ms < (1 - LEAST_GAIN) * self._ms[WIDE]

    def _gains(self, kind: str) -> bool:
        """Whether the model would be clearly faster with this precision wherever it is faster."""
        times = (layer.times for layer in self._layers if kind in layer.times)
        return self._pays(self._ms[WIDE] - sum(max(t[WIDE] - t[kind], 0) for t in times))

    def _ranking_rows(self, start: Tried) -> Rows:
        affordable = _RANKING_MS / (len(self._layers) * self._ms[WIDE])
        return start.worst.only(start.worst.groups[: max(int(affordable), 1)])

    @property
    def _timed_rows(self) -> Rows:
        return self._search_rows.only(self._search_rows.groups[:1])

    def _has_time(self) -> bool:
        note = f"The search used up its {self._seconds:g} seconds, so a faster plan may exist."
        if self._lab.trials.seconds > self._seconds and note not in self._notes:
            self._notes.append(note)
        return note not in self._notes

    def _why_wide(self) -> str:
        if not self._ms:
            return "it has no product or convolution that a precision would change"
        faster = [each for each in self._tried if self._pays(each.ms)]
        if not (faster or any(map(self._gains, self._starts))):
            return f"nothing narrower is {LEAST_GAIN:.0%} faster on this CPU"
        if any(each.is_refuted for each in faster):
            return "the faster plans broke the tolerance on the rows that the search had not seen"
        return "no plan that is clearly faster meets the tolerance"

    def _report(self, chosen: Tried | None) -> SearchReport:
        plan, wide = chosen.plan if chosen else {}, self._ms.get(WIDE, 0)
        if chosen:
            seen = self._search_rows.distinct
            unseen = self._proof_rows.distinct - seen
            rows = f"{len(seen)} rows, and proved it on {len(unseen)} more"
            outcome = f"found a plan {wide / chosen.ms:.2f}x as fast as fp32 on {rows}"
        else:
            outcome = f"kept the model in fp32: {self._why_wide()}"
        only_timed = [kind for kind in self._ms if kind != WIDE and not self._tried_start(kind)]
        plans = [
            self._describe({}, wide, 0.0),
            *(self._describe(self._starts[kind], self._ms[kind]) for kind in only_timed),
            *(self._describe(t.plan, t.ms, t.error, t.proof) for t in self._tried),
        ]
        ops = {node.name: node.op for node in self._lab.nodes}
        return SearchReport(
            cpu=self._lab.trials.cpu,
            notes=[f"Precision auto {outcome}.", *self._notes],
            plans=plans if self._ms else [],
            chosen=1 + len(only_timed) + self._tried.index(chosen) if chosen else 0,
            layers=[
                PlannedLayer(
                    nodes=layer.nodes,
                    op=ops[layer.nodes[0]],
                    precision=layer.precision_in(plan),
                    ms={kind: _rounded(ms) for kind, ms in layer.times.items()},
                )
                for layer in self._layers
            ],
        )

    def _describe(
        self, plan: Plan, ms: float, error: float | None = None, proof: float | None = None
    ) -> TriedPlan:
        counts = Counter(plan.get(node.name, WIDE) for node in self._lab.nodes)
        return TriedPlan(
            nodes={kind: counts[kind] for kind in reversed(NARROWING) if counts[kind]},
            ms=_rounded(ms),
            error=error and _rounded(error),
            proof=proof and _rounded(proof),
        )


def _rounded(figure: float) -> float:
    """JSON has no infinity."""
    return float(f"{min(figure, 1e30):.4g}")
