"""The choice of a form for kernels/winograd.h."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

_POINTS = (4, 6, 8)
FEW_CHANNELS = 8  # With fewer, the direct kernel takes a whole row of the window as one tap.
# An 8x8 grid has five times the error of 6x6. On Zen 3 it was faster only with few channels: by a
# quarter on ResNet's first layer.
_MOST_POINTS = 36

# Costs in multiply-adds, from profiles of ResNet's and HiFi-GAN's layers with AVX2 on Zen 3.
_VALUE_COSTS = {1: 12, 2: 14}  # To transform one value along one axis or two.
_FEWEST_VALUES = 16  # A narrower strip of channels takes as long.
_WEIGHT_COST = 5  # To transform one weight along one axis; F(4x4, 3x3) does both at once.
_STORE_COST = 4  # To start and store one sum.
_TAP_COST = 2  # For the direct kernel to step to the next tap.
_MARGIN = 0.85  # A smaller saving is not worth the rounding errors.


@dataclass(frozen=True)
class Form:
    """`kiln_winograd_form`: how one axis is transformed."""

    points: int
    outputs: int
    segments: int


@dataclass(frozen=True)
class Extent:
    """One axis of a convolution, as far as its cost goes."""

    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1

    def forms(self) -> Iterator[Form]:
        yield Form(1, 1, self.taps)
        phase_taps = math.ceil(self.taps / self.stride)
        for points in _POINTS:
            for taps in range(2, min(phase_taps, points - 1) + 1):
                yield Form(points, points - taps + 1, self.stride * math.ceil(phase_taps / taps))

    def patches(self, form: Form) -> int:
        spans, rest = divmod(self.outputs, form.outputs * self.dilation)
        return spans * self.dilation + min(rest, self.dilation)


def choose_forms(
    images: int, height: Extent, width: Extent, channels: int, filters: int
) -> tuple[Form, Form] | None:
    """Return the cheapest forms for the two axes, or None if the direct kernel is about as fast."""

    def cost(forms: tuple[Form, Form]) -> int:
        down, across = forms
        patches = images * height.patches(down) * width.patches(across)
        segments = down.segments * across.segments
        passes = 1 if down.points == 1 else 2
        transforms = _VALUE_COSTS[passes] * (segments * max(channels, _FEWEST_VALUES) + filters)
        products = (segments * channels + _STORE_COST) * filters
        weight_passes = 1 if down == across == Form(6, 4, 1) else passes
        weights = weight_passes * _WEIGHT_COST * segments * channels * filters
        return down.points * across.points * (patches * (products + transforms) + weights)

    few = channels < FEW_CHANNELS
    pairs = itertools.product(height.forms(), width.forms())
    best = min(((a, b) for a, b in pairs if few or a.points * b.points <= _MOST_POINTS), key=cost)
    steps = _TAP_COST * height.taps * (1 if few else width.taps)
    depth = height.taps * width.taps * channels
    direct = images * height.outputs * width.outputs * (depth + steps + _STORE_COST) * filters
    return best if cost(best) < _MARGIN * direct else None
