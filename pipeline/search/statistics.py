"""What calibration gathers about a tensor's channels, and the range that it makes of that."""

import math
from collections.abc import Sequence

import numpy as np

from graphkiln.pipeline.graph.dtypes import Array
from graphkiln.pipeline.preprocess.precision import Use
from graphkiln.pipeline.preprocess.ranges import Range, rounded_factors

_PEAKS = 64  # For each channel, of as many samples.
_RANGES_PER_OCTAVE = 8  # So coarse, ranges seldom depend on the CPU that measured them.
# These two gave ppocr-rec the least error on pictures that calibration had not seen.
_LEAST_SIZE = 0.25  # Of the mean: a channel that the data leaves idle may not always be so.
_CLIPPED_PER_PEAK = 64  # A peak stands for its neighbours, and for those of other data.


class Statistics:
    """Each channel's mean and deviation, and the samples' most extreme values in it."""

    def __init__(self, channels: int) -> None:
        self._count = 0
        self._sums, self._squares = np.zeros((2, channels))
        self._highs = self._lows = np.zeros((1, channels), np.float32)  # The lows are negated.

    def add(self, x: Array) -> None:
        """Take `[sample, channel, position]`. NaN and infinity count as zero."""
        highs, lows = x.max(axis=2), -x.min(axis=2)
        if not np.isfinite([highs, lows]).all():
            self.add(np.nan_to_num(x, posinf=0, neginf=0))
            return
        self._count += x.size // x.shape[1]
        self._sums += x.sum(axis=(0, 2), dtype=np.float64)
        self._squares += np.einsum("scp,scp->c", x, x, dtype=np.float64)
        self._highs = np.sort(np.concatenate([self._highs, highs]), axis=0)[-_PEAKS:]
        self._lows = np.sort(np.concatenate([self._lows, lows]), axis=0)[-_PEAKS:]

    def range_for(self, readers: Sequence[Use]) -> Range | None:
        """Choose what suits the nodes that read the tensor, or None if it was all zeros."""
        if not (self._highs.any() or self._lows.any()):
            return None
        means, highs, lows = self._sums / self._count, self._highs[-1], self._lows[-1]
        if readers[0].node.op == "Conv":
            factors = _balance(np.maximum(highs, lows), readers)
            low, high = self._bounds_of_least_error(factors)
        else:  # A product takes the means out, and finds each row's bounds as it runs.
            variances = self._squares / self._count - means**2
            factors = _balance(np.sqrt(variances.clip(0)), readers)
            low, high = (lows * factors).max(), (highs * factors).max()
        return Range(-_coarse(low), _coarse(high), factors, means * factors)

    def _bounds_of_least_error(self, factors: Array) -> tuple[float, float]:
        """Weigh the rounding of all elements against the clipping of the peaks."""
        shares = 2 ** -(np.arange(4 * _RANGES_PER_OCTAVE) / _RANGES_PER_OCTAVE)
        ends, clipping = [], []
        for peaks in (self._lows, self._highs):
            ends.append(max((peaks * factors).max(), 0) * shares)
            clipping.append([np.square((peaks - end / factors).clip(0)).sum() for end in ends[-1]])
        rounding = np.square(np.add.outer(*ends) / 255) / 12 * self._count * (factors**-2.0).sum()
        errors = rounding + _CLIPPED_PER_PEAK * np.add.outer(*clipping)
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return float(ends[0][low]), float(ends[1][high])


def _balance(sizes: Array, readers: Sequence[Use]) -> Array:
    """Return factors that even out the channels' sizes, as far as the weights can make up for it.

    A product's error goes with the norms of both operands, which are least where each channel is
    as large as its weights. A depthwise filter has its own scale, so it takes any factor for free.
    """
    factors = 1 / _raised(sizes)
    if not all(use.is_depthwise for use in readers):
        squares = sum(np.square(use.by_channel()).sum(axis=(1, 3)).ravel() for use in readers)
        factors = np.sqrt(factors * _raised(np.sqrt(squares)))
    return rounded_factors(factors / np.median(factors))


def _raised(sizes: Array) -> Array:
    return np.maximum(sizes, _LEAST_SIZE * sizes.mean(dtype=np.float64) or 1)


def _coarse(bound: float) -> float:
    if bound <= 0:
        return 0.0
    exponent = math.ceil(math.log2(bound) * _RANGES_PER_OCTAVE) / _RANGES_PER_OCTAVE
    return float(f"{2**exponent:.4g}")
