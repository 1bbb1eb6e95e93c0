"""What calibration knows of a node's input, and how `activation_ranges` spells it."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Self

import numpy as np

from graphkiln.pipeline.graph.dtypes import Array
from graphkiln.pipeline.request.options import ActivationRange
from graphkiln.runtime.errors import RequestError

# A channel takes two signed bytes, which stand for these. Every byte is valid.
_BYTES = np.arange(256, dtype=np.uint8).view(np.int8)
_FACTORS = np.ldexp(np.array([1, 1.25, 1.5, 1.75], np.float32)[_BYTES % 4], _BYTES // 4)
_MEANS = _BYTES.astype(np.int64) ** 3 / 127**3  # Of the range's larger end: finest near zero.


@dataclass(frozen=True)
class Range:
    """Each channel is multiplied by its factor, and the weights that it meets are divided by it.

    The bounds and the means are those of the multiplied channels.
    """

    low: float
    high: float
    factors: Array
    means: Array

    @classmethod
    def read(cls, entry: ActivationRange, channels: int, node: str) -> Self:
        low, high = entry[:2]
        try:
            content = b64decode(entry[2], validate=True) if len(entry) > 2 else bytes(2 * channels)
        except ValueError:
            content = b""
        codes = np.frombuffer(content, np.uint8)
        if len(codes) != 2 * channels:
            raise RequestError(
                f"The activation range of {node!r} does not describe its {channels} channels.",
                "Calibrate this model again, or give only the least and the greatest value.",
            )
        means = _MEANS[codes[channels:]] * max(-low, high)
        return cls(low, high, _FACTORS[codes[:channels]], means.astype(np.float32))

    def entry(self) -> ActivationRange:
        means = _nearest(_MEANS, self.means / max(-self.low, self.high))
        codes = np.concatenate([_nearest(_FACTORS, self.factors), means])
        return self.low, self.high, b64encode(codes.tobytes()).decode()

    def quantization(self) -> tuple[np.float32, np.uint8]:
        """Return the scale and the zero point that spread the range, and 0, over a byte."""
        low, high = min(self.low, 0), max(self.high, 0)
        scale = np.float32((high - low) / 255) or np.float32(1)
        return scale, np.uint8(round(-low / float(scale)))


def rounded_factors(factors: Array) -> Array:
    """Return the nearest factors that an entry can hold."""
    return _FACTORS[_nearest(_FACTORS, factors)]


def _nearest(table: Array, numbers: Array) -> Array:
    order = np.argsort(table).astype(np.uint8)
    return order[np.searchsorted((table[order][1:] + table[order][:-1]) / 2, numbers)]
