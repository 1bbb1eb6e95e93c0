"""The weights of kernels/convolution.h."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.engines.cpu.kernels.tiles.panels import pack_panels


def pack_filters(weights: NDArray[Any], panel: int) -> NDArray[Any]:
    """Turn `[group, filter, channel, tap]` into `[group, panel, tap, channel, filter]`.

    Depthwise weights are packed as one group of one channel, in panels of one vector.
    """
    groups, filters, channels, taps = weights.shape
    panels = pack_panels(weights.reshape(groups, filters, -1).swapaxes(1, 2), panel)
    # Two transpositions, each within the cache, are much faster than one.
    by_channel = panels.reshape(groups, -1, channels, taps, panel)
    return np.ascontiguousarray(by_channel.swapaxes(2, 3))
