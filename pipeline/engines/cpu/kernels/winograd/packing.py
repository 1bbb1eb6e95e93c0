"""What winograd_guard.h needs to know of the filters and of the forms."""

import math

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.engines.cpu.kernels.tiles.round_weights import has_round_column
from graphkiln.pipeline.engines.cpu.kernels.winograd.forms import Form
from graphkiln.pipeline.graph.dtypes import Array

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

Floats = NDArray[np.float32]


def least_support(forms: tuple[Form, Form]) -> float:
    return _LEAST_SUPPORT * math.prod(_MAGNIFICATIONS[form.points] for form in forms)


def channel_sizes(weights: Array, scales: Array | None, lanes: int) -> Floats:
    """Return `channel_sizes` for `[filter, channel, *taps]`, with each filter's scale if any.

    They are negative where the filters' sums could be exact, or a filter ignores so much of its
    window that the window's size says little about its terms.
    """
    filters, channels = weights.shape[:2]
    plain = np.full(channels + -channels % lanes, -1, np.float32)
    # A row for each filter: NumPy is slow over an axis as short as the taps.
    sizes = np.abs(weights, dtype=np.float32, order="C").reshape(filters, -1)
    largest, taps = sizes.max(axis=1), sizes.shape[1] // channels
    finite = (largest * (1 if scales is None else np.abs(scales)) < _LARGEST_WEIGHT).all()
    if not (finite and largest.any()) or has_round_column(weights.reshape(filters, -1).T, scales):
        return plain
    sizes = _divide_live(sizes, largest, axis=0)
    sizes /= sizes.mean(axis=1, keepdims=True)
    typical = sizes.mean(axis=0).reshape(channels, taps).mean(axis=1)
    evened = _divide_live(sizes, typical.repeat(taps), axis=1)
    most_zeros = evened.shape[1] * _MOST_ZERO_BYTES if weights.dtype == np.int8 else _MOST_ZEROS
    if _count_most(evened == 0) > most_zeros or _has_spiky_filter(evened):
        return plain
    relative = np.maximum(typical / typical.max(), np.float32(_LEAST_CHANNEL_SIZE))
    return np.pad(relative, (0, len(plain) - channels))


def _divide_live(sizes: Floats, divisors: Floats, axis: int) -> Floats:
    """Divide rows or columns in place, and drop those whose divisor is 0."""
    if not divisors.all():
        sizes, divisors = sizes.compress(divisors > 0, axis), divisors[divisors > 0]
    sizes /= np.expand_dims(divisors, 1 - axis)
    return sizes


def _has_spiky_filter(sizes: Floats) -> bool:
    roots = np.sqrt(np.square(sizes).mean(axis=1, keepdims=True))
    return any(
        _count_most(sizes < roots / times) > share * sizes.shape[1]
        for times, share in _MOST_FAINT.items()
    )


def _count_most(marks: NDArray[np.bool_]) -> int:
    return int(max(map(np.count_nonzero, marks)))
