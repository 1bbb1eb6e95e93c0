"""The choice of a Winograd form, and the weights that kernels/winograd.h reads."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.pipeline.codegen.packing.convolution import Floats

_CHUNK = 64  # WINOGRAD_CHUNK.
# As in winograd_transforms.h. On normal data, (0.625, 1.5) has a quarter of the error of (1, 2).
_PAIRS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
_MOST_POINTS = 36  # Of a patch. Rounding errors grow quickly with more.

# Costs, counted in multiply-adds.
_TRANSFORM_COST = 10  # For each point of each channel and filter.
_FETCH_COST = 14  # For each weight, which has to come from memory.
_MARGIN = 0.9  # Larger weights must save at least a tenth of the time.


@dataclass(frozen=True)
class Form:
    """`kiln_winograd_form`: how one axis is transformed."""

    points: int
    outputs: int
    segments: int

    @property
    def taps(self) -> int:
        """Of one segment."""
        return self.points - self.outputs + 1


@dataclass(frozen=True)
class Extent:
    """One axis of a convolution, as far as its cost goes."""

    outputs: int
    taps: int
    dilation: int

    def forms(self) -> Iterator[Form]:
        yield Form(1, 1, self.taps)
        for points in _PAIRS:
            for taps in range(2, min(self.taps, points - 1) + 1):
                yield Form(points, points - taps + 1, math.ceil(self.taps / taps))

    def patches(self, form: Form) -> int:
        spans, rest = divmod(self.outputs, form.outputs * self.dilation)
        return spans * self.dilation + min(rest, self.dilation)


def choose_forms(
    images: int, height: Extent, width: Extent, channels: int, filters: int
) -> tuple[Form, Form] | None:
    """Return the cheapest forms for the two axes, or None if the direct kernel is about as fast."""

    def product_cost(rows: int, weights: int) -> float:
        # Fetching overlaps with arithmetic, but not perfectly.
        return math.sqrt(rows**2 + _FETCH_COST**2) * weights * channels * filters

    def cost(forms: tuple[Form, Form]) -> float:
        down, across = forms
        patches = images * height.patches(down) * width.patches(across)
        points, segments = down.points * across.points, down.segments * across.segments
        transforms = patches * points * (segments * channels + filters) * _TRANSFORM_COST
        return product_cost(patches, points * segments) + transforms

    pairs = itertools.product(height.forms(), width.forms())
    allowed = [pair for pair in pairs if pair[0].points * pair[1].points <= _MOST_POINTS]
    best = min(allowed, key=cost)
    direct = product_cost(images * height.outputs * width.outputs, height.taps * width.taps)
    return best if cost(best) < _MARGIN * direct else None


def pack_winograd(direct: Floats, taps: tuple[int, int], height: Form, width: Form) -> Floats:
    """Transform one group of `pack_direct`'s result.

    The arithmetic is elementwise, so its rounding is the same on every machine.
    """
    panels, _, channels, panel = direct.shape
    windows = direct.reshape(panels, *taps, channels, panel)
    size = height.points * width.points * height.segments * width.segments * channels * panel
    packed = np.empty((panels, size), np.float32)
    for first in range(0, panels, _CHUNK // panel):
        chunk = slice(first, first + _CHUNK // panel)
        segments = _cut_into_segments(windows[chunk], height, width)
        columns = np.empty((height.points, *segments.shape[1:]), np.float32)
        _transform(height, segments, columns)
        points = packed[chunk].reshape(height.points, width.points, *segments.shape[2:])
        for column, row in zip(columns, points, strict=True):
            _transform(width, column, row)
    return packed.reshape(-1)


def _cut_into_segments(windows: Floats, height: Form, width: Form) -> Floats:
    """Return `[tap down, tap across, panel, segment down, segment across, channel, filter]`."""
    panels, down, across, *matrix = windows.shape
    padded = np.zeros(
        (panels, height.segments * height.taps, width.segments * width.taps, *matrix), np.float32
    )
    padded[:, :down, :across] = windows
    cut = padded.reshape(panels, height.segments, height.taps, width.segments, width.taps, *matrix)
    return cut.transpose(2, 4, 0, 1, 3, 5, 6)


def _transform(form: Form, taps: Floats, values: Floats) -> None:
    """Evaluate the polynomial whose coefficients are `taps` at each of the form's points."""
    values[-1] = taps[-1]
    if form.points == 1:
        return
    squares = [point * point for point in _PAIRS[form.points]]
    np.multiply(taps[0], np.float32(1 / math.prod(-square for square in squares)), out=values[0])
    for pair, point in enumerate(_PAIRS[form.points]):
        square = squares[pair]
        divisor = 2 * square * math.prod(square - other for other in squares if other != square)
        terms = [tap * np.float32(point**power / divisor) for power, tap in enumerate(taps)]
        even, odd = _add_up(terms[0::2]), _add_up(terms[1::2])
        np.add(even, odd, out=values[2 * pair + 1])
        np.subtract(even, odd, out=values[2 * pair + 2])


def _add_up(terms: Sequence[Floats]) -> Floats:
    total, *others = terms
    for term in others:
        total += term
    return total
