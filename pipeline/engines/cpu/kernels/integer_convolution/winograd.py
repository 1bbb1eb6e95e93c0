"""The call of integer_winograd.h, and when it pays."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    AVOIDED,
    Accuracy,
    Candidate,
    Choice,
    Settings,
)
from graphkiln.pipeline.engines.cpu.kernels.convolution.arguments import likely_side
from graphkiln.pipeline.engines.cpu.kernels.integer_convolution.call import band_arguments
from graphkiln.pipeline.engines.cpu.kernels.integer_convolution.ending import call_with_ending
from graphkiln.pipeline.engines.cpu.kernels.integers.packing import (
    may_dot,
    suits_short_sums,
    takes_long_steps,
)
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import INT8
from graphkiln.pipeline.ops.integer_convolution import IntegerConvolution

_MOST_SUM = 2 ** c_constant("integer_winograd.h", "WINOGRAD_SUM_BITS") - 1
_MOST_PATCHES = c_constant("integer_winograd.h", "MOST_PATCHES")
_BANDS = (16, 32, _MOST_PATCHES)

# Cycles for four channels and one vector of filters, from ResNet-18 and PP-OCR on Zen 5: for a
# patch, for a band, and for one pixel of the direct kernel.
_PRODUCTS, _PIXEL_TRANSFORM, _SUM_TRANSFORM = 36, 250, 750
_WEIGHT_TRANSFORM = 170
_DIRECT_WITH_DOTS = 4.8
_DIRECT_IN_SHORT_SUMS = 6.2  # On Zen 3 it wins on images of 7 x 7, and loses on 14 x 14.


def integer_winograd(c: IntegerConvolution, settings: Settings) -> Iterator[Candidate]:
    if _fits(c) and not takes_long_steps(settings.target):  # It reads steps of four.
        for patches in _BANDS:
            lower = partial(_call, c, settings.target, patches)
            cost = _cost(c, settings.target, patches)
            yield Candidate(
                Choice.of("integer_winograd", patches=patches), lower, cost, accuracy=Accuracy.PLAIN
            )


def _call(c: IntegerConvolution, target: Target, patches: int) -> Tensor:
    given = band_arguments(c, target, in_full=True)
    given.fields["band_patches"] = patches
    return call_with_ending("integer_winograd", c, given)


def _fits(c: IntegerConvolution) -> bool:
    weights = c.filters.weights
    if [(axis.taps, axis.stride, axis.dilation) for axis in c.axes] != [(3, 1, 1)] * 2:
        return False
    if c.filters.groups != 1 or c.filters.channels % 4 != 0 or weights.dtype is not INT8:
        return False
    if dims.proves(_MOST_SUM - 255 * 128 * 9 * c.filters.channels):
        return True
    known = ir.known(weights)
    assert known is not None
    halves = (side(known[0], 0).sum(axis=(1, 2, 3)) for side in (np.maximum, np.minimum))
    return all(255 * int(abs(sums).max()) <= _MOST_SUM for sums in halves)


def _cost(c: IntegerConvolution, target: Target, band: int) -> float:
    if target.architecture != "x86_64" or "amx_int8" in target.cpu_features:
        return AVOIDED
    channels, filters = dims.typical(c.filters.channels), dims.typical(c.filters.count)
    images, sides = dims.typical(c.x.shape[0]), [likely_side(axis.outputs) for axis in c.axes]
    patches = max(images, 1) * math.prod(-(-side // 4) for side in sides)
    each = _PRODUCTS + _PIXEL_TRANSFORM / filters + _SUM_TRANSFORM / channels
    cycles = patches * each + _WEIGHT_TRANSFORM * -(-patches // band)
    direct = _DIRECT_WITH_DOTS if may_dot(target) else 2 * _DIRECT_WITH_DOTS
    if suits_short_sums(9 * channels, filters, target):
        direct = _DIRECT_IN_SHORT_SUMS
    return cycles / (max(images, 1) * math.prod(sides) * direct)
