"""The planner against trying every plan, on random layers."""

import itertools
import math

import numpy as np
import pytest

from graphkiln.pipeline.search.descent import descend
from graphkiln.pipeline.search.lab import Tried
from graphkiln.pipeline.search.layers import group_layers
from graphkiln.pipeline.search.planner import (
    Layer,
    fastest_within,
    next_budget,
    predicted_harm,
    safer_for,
    time_of,
)

KINDS = "fp32", "bf16", "int8"


def random_layers(random, count):
    def layer(name, time, harm):
        times = time * np.cumprod([1, *random.uniform(0.4, 0.9, 2)])
        harms = [0, harm / 100, harm]
        return Layer((name,), *(dict(zip(KINDS, x, strict=True)) for x in (times, harms)))

    return [layer(f"n{n}", random.uniform(1, 2), random.lognormal(0, 2)) for n in range(count)]


@pytest.mark.parametrize("seed", range(10))
def test_a_plan_fits_its_budget_and_is_within_one_layer_of_the_best(seed):
    layers = random_layers(random := np.random.default_rng(seed), 6)
    budget, names = random.lognormal(0, 1), [layer.nodes[0] for layer in layers]
    plans = (dict(zip(names, k, strict=True)) for k in itertools.product(KINDS, repeat=6))
    best = min(time_of(plan, layers) for plan in plans if predicted_harm(plan, layers) <= budget)
    plan = fastest_within(budget, layers)
    assert predicted_harm(plan, layers) <= budget
    one_step = max(layer.times["fp32"] - layer.times["int8"] for layer in layers)
    assert time_of(plan, layers) <= best + one_step


@pytest.mark.parametrize("seed", range(20))
def test_the_descent_finds_a_fitting_plan_though_each_harm_is_misjudged(seed):
    true = random_layers(random := np.random.default_rng(seed), 30)
    wrong = random.lognormal(0, 0.7, 30)
    judged = [
        Layer(layer.nodes, layer.times, {kind: h * off for kind, h in layer.harms.items()})
        for layer, off in zip(true, wrong, strict=True)
    ]
    narrowest = fastest_within(math.inf, true)
    tried = [Tried(narrowest, predicted_harm(narrowest, true))]
    limit = tried[0].error / 10
    for plans in descend(judged, tried, limit, "cosine"):
        tried += [Tried(plan, predicted_harm(plan, true)) for plan in plans]
    found = min(time_of(each.plan, true) for each in tried if each.meets(limit))
    assert found <= 1.15 * time_of(fastest_within(limit, true), true)


def test_the_next_budget_lies_between_a_plan_with_room_to_spare_and_one_that_failed():
    assert next_budget(4, [(6, 6), (3.9, 2)]) == pytest.approx(4.95)


def test_a_small_layer_that_does_most_of_the_harm_is_widened_for_safety():
    large = Layer(("large",), {"fp32": 300, "int8": 100}, {"fp32": 0, "int8": 1})
    small = Layer(("small",), {"fp32": 2, "int8": 1}, {"fp32": 0, "int8": 2})
    plan = {"large": "int8", "small": "int8"}
    assert safer_for(0.015, plan, [large, small]) == {"large": "int8"}
    assert safer_for(0.005, plan, [large, small]) is None


def test_a_conversion_counts_against_the_layer_that_needs_it():
    profiles = {
        "fp32": [(["q", "k"], 4.0), (["norm"], 1.0), (["small"], 1.0)],
        "int8": [(["q"], 1.0), (["k"], 1.0), (["norm"], 1.0), ([], 0.75), (["small"], 0.25)],
    }
    names = ["q", "k", "small"]
    pair, small = group_layers(names, {"int8": dict.fromkeys(names, "int8")}, profiles)
    assert (pair.nodes, pair.times) == (("q", "k"), {"fp32": 4, "int8": 2})
    assert small.times == {"fp32": 2, "int8": 2}
    assert (pair.pays("int8"), small.pays("int8")) == (True, False)
