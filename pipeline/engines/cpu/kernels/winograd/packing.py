"""The choice of a form for kernels/winograd.h, and what its guard needs to know."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.engines.cpu.kernels.tiles.round_weights import has_round_column

_POINTS = (4, 6, 8)
FEW_CHANNELS = 8  # With fewer, the direct kernel takes a whole row of the window as one tap.
# Larger grids round more. On Zen 3 they pay only with few channels: 6x8 saves 15% on ResNet's
# first layer. 8x8 would save 10% more, but the guard would redo much of a photograph.
_MOST_POINTS, _MOST_POINTS_OF_FEW = 36, 48

# Costs in multiply-adds, from profiles of ResNet's and HiFi-GAN's layers with AVX2 on Zen 3.
_VALUE_COSTS = {1: 12, 2: 14}  # To transform one value along one axis or two.
_FEWEST_VALUES = 12  # A narrower strip of channels takes as long.
_WEIGHT_COST = 5  # To transform one weight along one axis; F(4x4, 3x3) does both at once.
_STORE_COST = 4  # To start and store one sum.
_TAP_COST = 2  # For the direct kernel to step to the next tap.
_MARGIN = 0.85  # A smaller saving is not worth the rounding errors.

# How much an axis with so many points magnifies rounding errors, and the support that keeps them
# below 2e-5 of a result's terms without it. Both are from hostile data against float64.
_MAGNIFICATIONS = {1: 1.0, 4: 1.5, 6: 3.5, 8: 7.0}
_LEAST_SUPPORT = 0.15
# The largest share of a filter's weights that may be so many times below its root mean square.
# Trained filters come near: the corpus has one with 23% of its weights 64 times below.
_MOST_FAINT = {20: 0.5, 64: 0.3}
_MOST_ZEROS = 3  # A window with any support has two channels in each of two pixels.
_MOST_ZERO_BYTES = 1 / 8  # Rounding to bytes makes zeros, but scatters them.
_LEAST_CHANNEL_SIZE = 2.0**-40  # Beside the largest, so that the guard still sees a huge input.
_LARGEST_WEIGHT = 2.0**30  # With an input that the guard lets pass, no product overflows.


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
    most = _MOST_POINTS_OF_FEW if few else _MOST_POINTS
    best = min(((a, b) for a, b in pairs if a.points * b.points <= most), key=cost)
    steps = _TAP_COST * height.taps * (1 if few else width.taps)
    depth = height.taps * width.taps * channels
    direct = images * height.outputs * width.outputs * (depth + steps + _STORE_COST) * filters
    return best if cost(best) < _MARGIN * direct else None


def least_support(forms: tuple[Form, Form]) -> float:
    return _LEAST_SUPPORT * math.prod(_MAGNIFICATIONS[form.points] for form in forms)


def channel_sizes(
    weights: NDArray[Any], scales: NDArray[Any] | None, lanes: int
) -> NDArray[np.float32]:
    """Return `channel_sizes` for `[filter, channel, *taps]`, with each filter's scale if any.

    They are negative where the filters' sums could be exact, or a filter ignores so much of its
    window that the window's size says little about its terms.
    """
    filters, channels = weights.shape[:2]
    plain = np.full(channels + -channels % lanes, -1, np.float32)
    sizes = np.abs(weights.astype(np.float32)).reshape(filters, channels, -1)
    largest = sizes.max(axis=(1, 2))
    finite = (largest * (1 if scales is None else np.abs(scales)) < _LARGEST_WEIGHT).all()
    if not (finite and largest.any()) or has_round_column(weights.reshape(filters, -1).T, scales):
        return plain
    sizes = sizes[largest > 0] / largest[largest > 0, None, None]
    sizes /= sizes.mean(axis=(1, 2), keepdims=True)
    typical = sizes.mean(axis=0).mean(axis=1)
    evened = (sizes[:, typical > 0] / typical[typical > 0, None]).reshape(len(sizes), -1)
    most_zeros = evened.shape[1] * _MOST_ZERO_BYTES if weights.dtype == np.int8 else _MOST_ZEROS
    if _count_most(evened == 0) > most_zeros or _has_spiky_filter(evened):
        return plain
    relative = np.maximum(typical / typical.max(), np.float32(_LEAST_CHANNEL_SIZE))
    return np.pad(relative, (0, len(plain) - channels))


def _has_spiky_filter(sizes: NDArray[np.float32]) -> bool:
    roots = np.sqrt(np.square(sizes).mean(axis=1, keepdims=True))
    return any(
        _count_most(sizes < roots / times) > share * sizes.shape[1]
        for times, share in _MOST_FAINT.items()
    )


def _count_most(marks: NDArray[np.bool_]) -> int:
    return int(max(map(np.count_nonzero, marks)))
