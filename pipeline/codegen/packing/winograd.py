"""The choice of a form for kernels/winograd.h."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

_POINTS = (4, 6, 8)
_MOST_POINTS = 36  # Of a patch. Rounding errors grow quickly with more.

# Costs in multiply-adds, from profiles of ResNet's and HiFi-GAN's layers with AVX2 on Zen 3.
_PASS_COST = 14  # To transform one value along one axis, for 1 to 8 channels alike.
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
        transforms = passes * _PASS_COST * (segments * max(channels, 16) + filters)
        products = (segments * channels + _STORE_COST) * filters
        weight_passes = 1 if down == across == Form(6, 4, 1) else passes
        weights = weight_passes * _WEIGHT_COST * segments * channels * filters
        return down.points * across.points * (patches * (products + transforms) + weights)

    pairs = itertools.product(height.forms(), width.forms())
    best = min(
        (pair for pair in pairs if pair[0].points * pair[1].points <= _MOST_POINTS), key=cost
    )
    pixels = images * height.outputs * width.outputs
    direct = pixels * (height.taps * width.taps * (channels + _TAP_COST) + _STORE_COST) * filters
    return best if cost(best) < _MARGIN * direct else None
