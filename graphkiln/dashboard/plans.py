"""The plans that `precision: auto` tried, placed by their time and their error."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass

from graphkiln.pipeline.request.search_report import SearchReport, TriedPlan
from graphkiln.runtime.description import Description

_DECADES = 8  # Errors further below the largest lie on the axis, as zero does.


@dataclass(frozen=True)
class Point:
    """A place in the plot, as shares of its width from the left and of its height from below."""

    number: int  # From 1.
    x: float
    y: float


@dataclass(frozen=True)
class PlanPlot:
    points: list[Point]
    most_ms: float  # Time runs from 0.
    least_error: float  # Errors are on a logarithmic scale.
    most_error: float
    tolerance: float  # As a share of the height.


def read_report(description: Description) -> SearchReport | None:
    found = json.loads(description.options).get("search_report")
    return None if found is None else SearchReport.model_validate(found)


def outcome(report: SearchReport, number: int) -> str:
    """Say what became of a plan, which is counted from 1."""
    plan = report.plans[number - 1]
    if number - 1 == report.chosen:
        return "chosen"
    return "only timed" if plan.error is None else "" if plan.proof is None else "refuted"


def layer_groups(report: SearchReport) -> list[tuple[tuple[str, str], list[str]]]:
    """Return the nodes of each precision and operator."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for layer in report.layers:
        groups[layer.precision, layer.op] += layer.nodes
    return sorted(groups.items())


def plot_plans(report: SearchReport, tolerance: float | None) -> PlanPlot:
    errors = {n: _error(plan) for n, plan in enumerate(report.plans, 1) if plan.error is not None}
    decades = [math.log10(min(error, 10)) for error in (*errors.values(), tolerance) if error] or [
        0
    ]
    top = math.floor(max(decades)) + 1
    bottom = max(math.ceil(min(decades)) - 1, top - _DECADES)
    most_ms = max((plan.ms for plan in report.plans), default=0) or 1

    def height(error: float | None) -> float:
        return min(max((math.log10(error) - bottom) / (top - bottom), 0), 1) if error else 0

    points = [Point(n, report.plans[n - 1].ms / most_ms, height(e)) for n, e in errors.items()]
    return PlanPlot(points, most_ms, 10.0**bottom, 10.0**top, height(tolerance))


def _error(plan: TriedPlan) -> float:
    return max(plan.error or 0, plan.proof or 0)
