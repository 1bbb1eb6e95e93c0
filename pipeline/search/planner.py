"""From each layer's times and harms to the fastest plan within a budget. It runs no model.

A *plan* gives precisions by node name. A *harm* is an error on a scale on which those of
different layers add up, as the variances of independent roundings do.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from graphkiln.pipeline.request.metrics import Metric

Plan = Mapping[str, str]

WIDE = "fp32"
NARROWING = (WIDE, "bf16x3", "fp16", "bf16", "int8")  # From the finest.
LEAST_GAIN = 0.05  # A smaller share of a time may be noise, and is not worth any error.

_SAFER_PARTS = (0.25, 0.5, 0.6, 0.7, 0.8, 0.85)  # Of a plan's harm. More is not worth a build.


@dataclass
class Layer:
    """Nodes that take one precision together."""

    nodes: tuple[str, ...]
    times: dict[str, float]  # By precision.
    harms: dict[str, float] = field(default_factory=lambda: {WIDE: 0.0})

    def precision_in(self, plan: Plan) -> str:
        return plan.get(self.nodes[0], WIDE)

    def pays(self, precision: str) -> bool:
        """Whether the layer is clearly faster so than in any finer precision that it may take."""
        finer = (self.times[other] for other in _finer(precision, self.harms))
        return self.times.get(precision, math.inf) < (1 - LEAST_GAIN) * min(finer, default=0)


def harm_of(error: float, metric: Metric) -> float:
    """One minus a cosine is already half the square of an angle."""
    return error if metric == "cosine" else error * error


def share_out(together: float, alone: Sequence[float]) -> list[float]:
    """Divide the harm of narrowing some layers among them, by what each does alone."""
    finite = sum(filter(math.isfinite, alone))
    # No layer is free of harm, or no budget could keep it wide.
    least = min((harm for harm in alone if 0 < harm < math.inf), default=1) / 10
    alone = [max(harm, least) if math.isfinite(harm) else max(finite, 1) for harm in alone]
    scale = together / sum(alone) if alone and math.isfinite(together) else 1
    return [harm * scale for harm in alone]


def time_of(plan: Plan, layers: Iterable[Layer]) -> float:
    return sum(layer.times[layer.precision_in(plan)] for layer in layers)


def predicted_harm(plan: Plan, layers: Iterable[Layer]) -> float:
    return sum(layer.harms.get(layer.precision_in(plan), 0) for layer in layers)


def fastest_within(budget: float, layers: Sequence[Layer]) -> Plan:
    """Narrow layers in order of the time saved for the harm added, skipping what does not fit."""
    chosen = [WIDE] * len(layers)
    steps = ((worth, n, to) for n, layer in enumerate(layers) for worth, to in _steps(layer))
    for _, number, precision in sorted(steps, key=lambda step: -step[0]):
        layer, present = layers[number], chosen[number]
        added = layer.harms[precision] - layer.harms[present]
        if added <= budget and layer.times[precision] < layer.times[present]:
            chosen[number], budget = precision, budget - added
    pairs = zip(layers, chosen, strict=True)
    return {node: kind for layer, kind in pairs if kind != WIDE for node in layer.nodes}


def safer_for(share: float, plan: Plan, layers: Sequence[Layer]) -> Plan | None:
    """Return the least harmful plan that takes at most this share more time, if it is safer."""
    harm, longest = predicted_harm(plan, layers), (1 + share) * time_of(plan, layers)
    safer = (fastest_within(harm * part, layers) for part in _SAFER_PARTS)
    return next((each for each in safer if time_of(each, layers) <= longest), None)


def next_budget(limit: float, tried: Sequence[tuple[float, float]]) -> float:
    """Guess the predicted harm at which the measured one meets the limit, from pairs of both."""
    too_much = min((predicted for predicted, harm in tried if harm > limit), default=math.inf)
    enough = max((p for p, harm in tried if harm <= limit and p < too_much), default=0.0)
    if too_much == math.inf:
        return math.inf
    below, above = (dict(tried).get(end, math.inf) for end in (enough, too_much))
    if enough and below < limit < above < math.inf:
        return enough + (too_much - enough) * (limit - below) / (above - below)
    ratios = [
        (abs(math.log(harm / limit)), predicted / harm)
        for predicted, harm in tried
        if limit and predicted and 0 < harm < math.inf
    ]
    guess = limit * min(ratios)[1] if ratios else 0
    if enough < guess < too_much:
        return guess
    return math.sqrt(enough * too_much) or too_much / 4


def _steps(layer: Layer) -> Iterator[tuple[float, str]]:
    """Yield each precision that pays, with the least time that it saves for a unit of harm."""
    for precision in filter(layer.pays, layer.harms):
        time, harm = layer.times[precision], layer.harms[precision]
        worths = (
            (layer.times[finer] - time) / (harm - layer.harms[finer])
            for finer in _finer(precision, layer.harms)
            if harm > layer.harms[finer]
        )
        yield min(worths, default=math.inf), precision


def _finer(precision: str, among: Iterable[str]) -> list[str]:
    return [other for other in among if NARROWING.index(other) < NARROWING.index(precision)]
