"""The weights of convolution.h."""

import math
from collections.abc import Sequence

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernels.tiles.panels import pack_panels
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, Array
from graphkiln.pipeline.ops.convolution import Filters
from graphkiln.pipeline.ops.operands import as_weight


def packed_filters(filters: Filters, target: Target, *, depthwise: bool) -> Tensor:
    """Return the weights as a kernel reads them. Narrow ones are widened on each run."""
    groups, share, channels, *window = dims.static(filters.weights.shape) or ()
    taps, width = math.prod(window), target.lanes if depthwise else target.panel
    if depthwise:
        groups, share = 1, groups
    plain = (groups, share, channels, taps)
    shape = (groups, math.ceil(share / width), taps, channels, width)

    def filter_at(panel: Dim, lane: Dim) -> Dim:
        return dims.minimum(panel * width + lane, share - 1)

    if not filters.constant:
        flat = ir.reshape(filters.widened(FLOAT32), plain)
        return ir.Map(shape, lambda g, p, t, c, lane: flat[g, filter_at(p, lane), c, t])

    narrow = filters.weights.dtype is not FLOAT32
    stored = filters.weights if narrow else filters.widened(FLOAT32)
    wide = ir.packed(stored.dtype, shape, pack_filters, stored, plain, width)
    wide = wide.cast(FLOAT32)
    if narrow and (scales := filters.scales):
        lanes = (*shape[:2], 1, 1, width)
        return wide * as_weight(
            ir.Map(lanes, lambda g, p, _t, _c, lane: scales[g * share + filter_at(p, lane)])
        )
    return wide


def pack_filters(weights: Array, shape: Sequence[int], panel: int) -> Array:
    """Turn the shape `[group, filter, channel, tap]` into `[group, panel, tap, channel, filter]`.

    Depthwise weights are packed as one group of one channel, in panels of one vector.
    """
    groups, filters, channels, taps = shape
    panels = pack_panels(weights.reshape(groups, filters, -1).swapaxes(1, 2), panel)
    # Two transpositions, each within the cache, are much faster than one.
    by_channel = panels.reshape(groups, -1, channels, taps, panel)
    return np.ascontiguousarray(by_channel.swapaxes(2, 3))
