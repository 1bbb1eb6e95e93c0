"""Weights for kernels/convolution.h and depthwise.h, from ONNX's `[filter, channel, *taps]`."""

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.codegen.packing.panels import pack_panels

Floats = NDArray[np.float32]


def pack_direct(weights: Floats, groups: int, panel: int) -> Floats:
    """Return `[group, panel, tap, channel, filter in the panel]`."""
    filters, channels = weights.shape[:2]
    matrices = weights.reshape(groups, filters // groups, -1).swapaxes(1, 2)
    panels = pack_panels(matrices, panel)
    # Two transpositions, each within the cache, are much faster than one.
    by_channel = panels.reshape(*panels.shape[:2], channels, -1, panel)
    return np.ascontiguousarray(by_channel.swapaxes(2, 3))


def pack_depthwise(weights: Floats, lanes: int) -> Floats:
    """Return `[vector of channels, tap, lane]`."""
    return pack_panels(weights.reshape(len(weights), -1).T, lanes)
