"""Tells lifting.h whether a kernel's constant weights have tiny elements."""

import numpy as np

from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.graph.dtypes import Array

_TINY = 2.0 ** -c_constant("lifting.h", "TINY_POWER")
_CHUNK = 1 << 16  # Elements, so that NumPy's passes over them stay in the cache.


def find_tiny_weights(weights: Array, scales: Array | None = None) -> Array:
    """Return `tiny_weights`: whether any weight, times the least scale, is tiny and not zero."""
    least = _least_size(weights) * (1 if scales is None else _least_size(scales))
    return np.array([least < _TINY], np.int32)


def _least_size(values: Array) -> float:
    """Sizes are ordered like their bits, and less one, those of zero wrap around to the top."""
    flat, least = values.ravel("K"), np.float32(np.inf).view(np.uint32) - 1
    for start in range(0, flat.size, _CHUNK):
        bits = np.abs(flat[start : start + _CHUNK], dtype=np.float32).view(np.uint32)
        bits -= 1
        least = min(least, bits.min())
    return float((least + 1).view(np.float32))
