"""The ways to cut an image into patches, and what each costs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.engines.cpu.kernels.convolution.arguments import FEW_CHANNELS

_POINTS = range(4, c_constant("winograd_points.h", "MOST_POINTS") + 1, 2)
# Larger grids round more. On Zen 3 they pay only with few channels: 6x8 saves 15% on ResNet's
# first layer. 8x8 would save 10% more, but the guard would redo much of a photograph.
_MOST_POINTS, _MOST_POINTS_OF_FEW = 36, 48

# Costs in multiply-adds, from profiles of ResNet's and HiFi-GAN's layers with AVX2 on Zen 3.
_VALUE_COSTS = {1: 12, 2: 14}  # To transform one value along one axis or two.
_FEWEST_VECTORS = 1.5  # A narrower strip of channels takes as long.
_WEIGHT_COST = 5  # To transform one weight along one axis; F(4x4, 3x3) does both at once.
_STORE_COST = 4  # To start and store one sum.
_TAP_COST = 2  # For the direct kernel to step to the next tap.
MARGIN = 0.85  # A smaller saving is not worth the rounding errors.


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


def rate_forms(
    images: int, height: Extent, width: Extent, channels: int, filters: int, lanes: int
) -> dict[tuple[Form, Form], float]:
    """Return the cost of each pair of forms. Below 1, it is worth taking over the direct kernel."""

    def values(count: int) -> int:
        return math.ceil(count / lanes) * lanes

    def cost(forms: tuple[Form, Form]) -> float:
        down, across = forms
        patches = images * height.patches(down) * width.patches(across)
        segments = down.segments * across.segments
        passes = 1 if down.points == 1 else 2
        inputs = segments * max(values(channels), _FEWEST_VECTORS * lanes)
        transforms = _VALUE_COSTS[passes] * (inputs + values(filters))
        products = (segments * channels + _STORE_COST) * filters
        weight_passes = 1 if down == across == Form(6, 4, 1) else passes
        weights = weight_passes * _WEIGHT_COST * segments * channels * filters
        return down.points * across.points * (patches * (products + transforms) + weights)

    few = channels < FEW_CHANNELS
    pairs = itertools.product(height.forms(), width.forms())
    most = _MOST_POINTS_OF_FEW if few else _MOST_POINTS
    walk = _TAP_COST * height.taps * (1 if few else width.taps)
    depth = height.taps * width.taps * channels
    direct = images * height.outputs * width.outputs * (depth + walk + _STORE_COST) * filters
    limit = MARGIN * max(direct, 1)
    return {(a, b): cost((a, b)) / limit for a, b in pairs if a.points * b.points <= most}
