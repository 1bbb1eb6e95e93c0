"""The call of bf16_winograd.h, and its transformed weights."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.engines.cpu.kernels.bf16 import call, packing
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    AVOIDED,
    Accuracy,
    Candidate,
    Choice,
    Settings,
)
from graphkiln.pipeline.engines.cpu.kernels.convolution.arguments import likely_side
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import BFLOAT16, Array
from graphkiln.pipeline.ops.convolution import Convolution

_STRIP_PANELS = c_constant("bf16_finish.h", "STRIP_PANELS")
_POINTS = 16
_BAND_KILOBYTES = (512, 128)  # The first is the usual one.

# Costs in multiply-adds, from profiles of ResNet's layers on Zen 5.
_INPUT_COST, _RESULT_COST = 8, 10  # To transform one value of a patch.
_WEIGHT_COST = 8  # To read a weight from memory.
_PROFILED_LANES = 16  # Arm's BFMMLA multiplies as much in a cycle, but its vectors are narrower.
_MARGIN = 0.8  # A smaller saving is not worth the rounding errors and the larger file.


def bf16_winograd(c: Convolution, settings: Settings) -> Iterator[Candidate]:
    fits = [(a.taps, a.stride, a.dilation) for a in c.axes] == [(3, 1, 1)] * 2
    if not (fits and c.filters.groups == 1 and c.filters.constant):
        return
    if (
        call.computes_in_bf16(c.arithmetic, settings.target)
        and not settings.options.plain_arithmetic
    ):
        cost = _cost(c, settings.target)
        for size in _BAND_KILOBYTES:
            choice = Choice.of("bf16_winograd", band_kilobytes=size)
            yield Candidate(
                choice, partial(_call, c, size, settings.target), cost, accuracy=Accuracy.NARROW
            )


def _cost(c: Convolution, target: Target) -> float:
    if "amx_bf16" in target.cpu_features:  # Tiles multiply faster than vectors transform.
        return AVOIDED
    channels, filters = dims.typical(c.filters.channels), dims.typical(c.filters.count)
    filters += -filters % packing.PANEL
    images, sides = max(dims.low(c.x.shape[0]), 1), [likely_side(a.outputs) for a in c.axes]
    patches = images * math.prod(math.ceil(side / 2) for side in sides)
    transforms = _INPUT_COST * (channels + -channels % packing.STEP) + _RESULT_COST * filters
    transforms *= _PROFILED_LANES // target.lanes
    own = _POINTS * ((patches + _WEIGHT_COST) * channels * filters + patches * transforms)
    direct = 9 * max(images * math.prod(sides), 1) * channels * filters
    return call.convolution_cost(c, target) * own / (direct * _MARGIN)


def _call(c: Convolution, band_kilobytes: int, target: Target) -> Tensor:
    channels, filters = dims.typical(c.filters.channels), dims.typical(c.filters.count)
    size = _POINTS * math.prod(packing.packed_shape(channels, filters, target))
    weights = ir.packed(BFLOAT16, [size], pack_transformed, c.filters.weights, target)
    return call.call_convolution("bf16_winograd", c, weights, band_kilobytes, target)


def pack_transformed(weights: Array, target: Target) -> Array:
    """Transform `[1, filter, channel, 3, 3]` in fp32, and lay it out as `[strip][point][panel]`."""

    def transformed(g: Array) -> Array:
        ends = g[0] + g[2]
        return np.stack([g[0], (ends + g[1]) / 2, (ends - g[1]) / 2, g[2]], axis=1)

    by_tap = np.ascontiguousarray(weights[0].transpose(2, 3, 0, 1), np.float32)
    points = transformed(transformed(by_tap)).reshape(_POINTS, *by_tap.shape[2:])
    panels = packing.pack(points.swapaxes(1, 2), target)
    starts = range(0, panels.shape[1], _STRIP_PANELS)
    return np.concatenate([panels[:, start : start + _STRIP_PANELS].ravel() for start in starts])
