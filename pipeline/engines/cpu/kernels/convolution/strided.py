"""Two ways to open a strided convolution to the fast methods."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    AVOIDED,
    Accuracy,
    Candidate,
    Choice,
    Settings,
)
from graphkiln.pipeline.engines.cpu.kernels.convolution import arguments
from graphkiln.pipeline.engines.cpu.kernels.gemm import strassen
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.ops.convolution import Convolution
from graphkiln.pipeline.ops.epilogues import NO_EPILOGUE
from graphkiln.pipeline.ops.products import FloatLinear, Part
from graphkiln.pipeline.ops.windows import Axis, positions

# On Zen 3, one product saved 5% to 15% of the direct kernel's time, and phases 10% to 19%. Neither
# gained with 128 filters, nor beat a form of Winograd's that wastes no tap, which costs under 0.9.
_WINDOWS_COST, _PHASES_COST = 0.95, 0.9
_LEAST_SIDE, _FEWEST_PIXELS = 256, 96


def strided(c: Convolution, settings: Settings) -> Iterator[Candidate]:
    """`c` has one group, constant weights and several taps."""
    if settings.options.plain_arithmetic or all(axis.stride == 1 for axis in c.axes):
        return
    channels, filters = dims.typical(c.filters.channels), dims.typical(c.filters.count)
    pixels = math.prod(arguments.likely_side(axis.outputs, len(c.axes)) for axis in c.axes)
    depth = channels * dims.typical_size(axis.taps for axis in c.axes)
    is_large = pixels >= _FEWEST_PIXELS and filters >= _LEAST_SIDE
    if all(axis.stays_inside for axis in c.axes) and strassen.fits(depth):
        cost = _WINDOWS_COST if is_large and depth >= 2 * _LEAST_SIDE else AVOIDED
        yield Candidate(
            Choice("linear"), partial(multiply_windows, c), cost, accuracy=Accuracy.GUARDED
        )
    if _has_unequal_phases(c):
        cost = _PHASES_COST if is_large and channels >= _LEAST_SIDE else AVOIDED
        yield Candidate(
            Choice("by_phase"), partial(_sum_by_phase, c), cost, accuracy=Accuracy.GUARDED
        )


def multiply_windows(c: Convolution) -> Tensor:
    """Make each window a row of a product. Along one axis, the rows are read where they lie."""
    filters, rank = c.filters, len(c.axes)
    window = (*filters.weights.shape[3:], filters.channels)
    depth = dims.product(window)

    def element(image: Dim, *index: Dim) -> Scalar:
        *taps, channel = ir.split_index(index[rank], window)
        return c.x[(image, channel, *positions(c.axes, index[:rank], tuple(taps)))]

    rows = ir.Map((c.shape[0], *c.shape[2:], depth), element)
    by_filter = ir.reshape(ir.move_axis(filters.weights, 2, -1), [filters.count, depth])
    parts = [Part(ir.transpose(by_filter, [1, 0]), filters.scales, bias=filters.bias)]
    product = FloatLinear(rows, parts, arguments.residual(c), c.epilogue, dims.product(c.shape[2:]))
    return ir.move_axis(ir.solve(product), -1, 1)


def _has_unequal_phases(c: Convolution) -> bool:
    axis, *others = c.axes
    is_odd = axis.stride == 2 and axis.dilation == 1 and axis.taps % 2 == 1
    has_room = not c.epilogue.residual_is_late  # One phase's sums are the other's residual.
    return is_odd and has_room and not others and isinstance(axis.before, int)


def _sum_by_phase(c: Convolution) -> Tensor:
    """Convolve the odd taps and the even ones apart. Winograd's kernel would pad the fewer."""
    odd = replace(_phase(c, 1), epilogue=NO_EPILOGUE).lower()
    even = _phase(c, 0)
    return replace(even, filters=replace(even.filters, bias=None), residual=odd).lower()


def _phase(c: Convolution, first_tap: int) -> Convolution:
    """Return the convolution of stride 1 that every other tap makes with every other input."""
    [axis] = c.axes
    offset = axis.input(0, first_tap)
    start = offset % 2
    inputs, taps = dims.ceil_div(axis.inputs - start, 2), dims.ceil_div(axis.taps - first_tap, 2)
    weights = ir.narrow(c.filters.weights, 3, first_tap, taps, 2)
    return replace(
        c,
        x=ir.narrow(c.x, 2, start, inputs, 2),
        filters=replace(c.filters, weights=weights),
        axes=[Axis(inputs, axis.outputs, taps, before=(start - offset) // 2)],
    )
