"""The search that all precisions share: rank the layers, plan, build, measure, and plan again."""

import math
from collections.abc import Iterator, Sequence

from graphkiln.pipeline.request.metrics import Metric
from graphkiln.pipeline.search import planner
from graphkiln.pipeline.search.lab import Lab, Rows, Tried
from graphkiln.pipeline.search.planner import WIDE, Layer, Plan, harm_of, time_of

_MOST_ROUNDS = 5
_NEAR = 0.7  # A plan that fits with this share of the limit leaves too little to look for.
_BUDGET_SHARES = (1, 0.5)  # Each round builds two plans, side by side.
_LEAST_PROGRESS = 0.02  # A plan that would save less of the time is not built.


def rank(
    lab: Lab, layers: Sequence[Layer], plan: Plan, error: float, rows: Rows | None, metric: Metric
) -> None:
    """Give the layers that a plan narrows their shares of its error: measured on rows, or equal."""
    narrow = [layer for layer in layers if layer.precision_in(plan) != WIDE]
    errors = lab.errors_alone(plan, narrow, rows) if rows and narrow else [1.0] * len(narrow)
    harms = planner.share_out(harm_of(error, metric), [harm_of(e, metric) for e in errors])
    for layer, harm in zip(narrow, harms, strict=True):
        layer.harms[layer.precision_in(plan)] = harm


def descend(
    layers: Sequence[Layer], tried: Sequence[Tried], limit: float, metric: Metric
) -> Iterator[list[Plan]]:
    """Yield plans to try next. The caller adds them to `tried` before it asks for more."""
    known = len(tried)
    for _ in range(_MOST_ROUNDS):
        if any(each.meets(limit) and each.error >= _NEAR * limit for each in tried[known:]):
            return
        best = min(
            time_of(plan, layers) for plan in [{}, *(t.plan for t in tried if t.meets(limit))]
        )
        seen = [(planner.predicted_harm(t.plan, layers), _harm(t, limit, metric)) for t in tried]
        budget = planner.next_budget(harm_of(limit, metric), seen)
        plans: list[Plan] = []
        for share in _BUDGET_SHARES:
            plan = planner.fastest_within(budget * share, layers)
            is_new = plan not in [*plans, *(each.plan for each in tried)]
            if is_new and time_of(plan, layers) < (1 - _LEAST_PROGRESS) * best:
                plans.append(plan)
        if not plans:
            return
        yield plans


def _harm(tried: Tried, limit: float, metric: Metric) -> float:
    """A refuted plan is too harmful, even if the search's own rows show nothing of it."""
    return math.inf if tried.is_refuted and tried.error <= limit else harm_of(tried.error, metric)
