"""The call of convolution.h, and ways to put a convolution as a simpler problem."""

import math
from collections.abc import Iterator
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Scalar, Tensor
from graphkiln.pipeline.engines.cpu.kernels.amx.splitting import split_fields
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    Accuracy,
    Candidate,
    Choice,
    Settings,
    Tuning,
    blockings,
    favour,
    tuned,
)
from graphkiln.pipeline.engines.cpu.kernels.convolution import arguments
from graphkiln.pipeline.engines.cpu.kernels.convolution.strided import multiply_windows, strided
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.ops.convolution import Convolution, Filters
from graphkiln.pipeline.ops.windows import Axis, positions, read, unless_padding

_FEW_FILTERS = 4  # One filter of 7 x 32 weights took eight times as long in the direct kernel.
_MOST_GROWTH = 8  # Of an image, when each tap of each filter is a channel.
_THIN_MATRIX, _MANY_PIXELS = 128, 1024  # From profiles of ResNet-50 and PP-OCR on Zen 3.


def direct(c: Convolution, settings: Settings) -> Iterator[Candidate]:
    def lower(tuning: Tuning) -> Tensor:
        given = arguments.layer(c, settings.target) | arguments.image(c)
        given.fields |= {**split_fields(c, settings), **tuning}
        return arguments.call("convolution", c, given)

    pixels = math.prod(map(arguments.likely_side, c.shape[2:]))
    yield from tuned("direct", lower, blockings("rows", (24, 96), pixels), accuracy=Accuracy.PLAIN)
    if c.filters.groups != 1:
        return
    if c.is_bare and _fits_by_tap(c):
        yield Candidate(
            Choice("by_tap"),
            partial(_sum_by_tap, c),
            favour(has_few_filters(c)),
            accuracy=Accuracy.GUARDED,
        )
    if c.filters.constant and all(axis.taps == 1 and axis.stays_inside for axis in c.axes):
        # Where the weights are small beside the images, the direct kernel prefetches better.
        thinnest = min(dims.typical(c.filters.channels), dims.typical(c.filters.count))
        cost = favour(thinnest >= _THIN_MATRIX or pixels < _MANY_PIXELS)
        yield Candidate(
            Choice("linear"), partial(multiply_windows, c), cost, accuracy=Accuracy.GUARDED
        )
    elif c.filters.constant and any(axis.taps != 1 for axis in c.axes):
        yield from strided(c, settings)


def has_few_filters(c: Convolution) -> bool:
    """Tell whether a tile would be mostly padding, and every input is worth multiplying."""
    few = c.filters.groups == 1 and dims.typical(c.filters.count) <= _FEW_FILTERS
    taps = dims.typical_size(axis.taps for axis in c.axes)
    return few and taps <= dims.typical(c.filters.channels) and _fits_by_tap(c)


def _fits_by_tap(c: Convolution) -> bool:
    """The method multiplies every input pixel by every tap, and stores all the products."""
    taps = dims.typical_size(axis.taps for axis in c.axes)
    small = taps * dims.typical(c.filters.count) <= _MOST_GROWTH * dims.typical(c.filters.channels)
    return small and taps > 1 and all(axis.stride == 1 for axis in c.axes)


def _sum_by_tap(c: Convolution) -> Tensor:
    """Make each tap of each filter a pointwise filter, and add up their shifted results."""
    count, window = c.filters.count, c.filters.weights.shape[3:]
    shape = (1, count * dims.product(window), c.filters.channels, *[1] * len(window))
    weights = ir.reshape(ir.move_axis(c.filters.widened(FLOAT32), 2, -1), shape)
    pointwise = [Axis(axis.inputs, axis.inputs, taps=1) for axis in c.axes]
    products = Convolution(c.x, Filters(weights, constant=c.filters.constant), pointwise).lower()

    def term(index: Index, taps: Index) -> Scalar:
        place = positions(c.axes, index[2:], taps)
        column = ir.flat_index((index[1], *taps), (count, *window))
        return unless_padding(read(products, (index[0], column), c.axes, place), c.axes, place, 0)

    return c.add_bias(ir.reduction("add", c.shape, window, term))
