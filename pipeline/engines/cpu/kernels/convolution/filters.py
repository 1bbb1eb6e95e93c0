"""A convolution's weights, and the form in which the kernels read them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernels.convolution.packing import pack_filters
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, Array, DType
from graphkiln.pipeline.ops.operands import as_weight


@dataclass(frozen=True)
class Filters:
    weights: Tensor  # [group, filter, channel, *taps], perhaps of a narrow type.
    bias: Tensor | None = None
    scales: Tensor | None = None  # Each filter's weights are multiplied by its scale.
    constant: bool = False  # The weights and the scales can be packed at compile time.

    @property
    def groups(self) -> Dim:
        return self.weights.shape[0]

    @property
    def count(self) -> Dim:
        return self.groups * self.weights.shape[1]

    @property
    def channels(self) -> Dim:
        return self.weights.shape[2]

    def widened(self, dtype: DType) -> Tensor:
        wide = self.weights.cast(dtype)
        shape = [*wide.shape[:2], *[1] * (wide.rank - 2)]
        return wide * ir.reshape(self.scales, shape) if self.scales else wide


def packed_filters(filters: Filters, *, depthwise: bool) -> Tensor:
    """Return the weights as a kernel reads them. Narrow ones are widened on each run."""
    target = ir.settings().target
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
    wide = ir.packed(stored.dtype, shape, _pack_filters, stored, plain, width)
    wide = wide.cast(FLOAT32)
    if narrow and (scales := filters.scales):
        lanes = (*shape[:2], 1, 1, width)
        return wide * as_weight(
            ir.Map(lanes, lambda g, p, _t, _c, lane: scales[g * share + filter_at(p, lane)])
        )
    return wide


def _pack_filters(weights: Array, shape: Sequence[int], width: int) -> Array:
    return pack_filters(weights.reshape(shape), width)
