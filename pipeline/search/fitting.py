"""Fitting a precision that the user chose to a tolerance, by keeping some nodes in fp32.

Nothing is timed, so equal inputs give equal plans.
"""

from collections.abc import Sequence

from graphkiln.pipeline.request.metrics import Metric
from graphkiln.pipeline.search.descent import descend, rank
from graphkiln.pipeline.search.lab import Lab
from graphkiln.pipeline.search.nodes import Narrowable
from graphkiln.pipeline.search.planner import WIDE, Layer, Plan, time_of

_RANKING_RUNS = 2  # Of the worst rows, for each node.


def fit(lab: Lab, asked: Plan, limit: float, metric: Metric) -> Plan:
    """Return as much of the plan as keeps the error within the limit on all of the data."""
    rows = lab.survey(beside=[lab.building(asked)])
    if rows is None:
        return asked
    tried = [first] = lab.measure([asked], rows, every_size=True)
    if first.meets(limit):
        return asked
    layers = _layers(lab.nodes)
    rank(lab, layers, asked, first.error, rows.only(first.worst.groups[:_RANKING_RUNS]), metric)
    for plans in descend(layers, tried, limit, metric):
        tried += lab.measure(plans, rows, every_size=True)
    fitting = [each.plan for each in tried if each.meets(limit)]
    return min(fitting, key=lambda plan: time_of(plan, layers), default={})


def _layers(nodes: Sequence[Narrowable]) -> list[Layer]:
    """In place of a time, keeping a node wide costs its shares of the products and the weights."""
    products = sum(node.products for node in nodes) or 1
    weights = sum(node.weights for node in nodes) or 1
    costs = {node: node.products / products + node.weights / weights for node in nodes}
    return [Layer((node.name,), {WIDE: cost, node.precision: 0}) for node, cost in costs.items()]
