"""The calls of integer_convolution.h and integer_depthwise.h."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Field, Operand, Tensor
from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    PREFERRED,
    USUAL,
    Accuracy,
    Candidate,
    Choice,
    Settings,
)
from graphkiln.pipeline.engines.cpu.kernels.convolution.arguments import (
    PITCHES,
    Arguments,
    three_axes,
    window_fields,
)
from graphkiln.pipeline.engines.cpu.kernels.integer_convolution.ending import (
    call_with_ending,
    unsigned,
    voxels,
)
from graphkiln.pipeline.engines.cpu.kernels.integer_convolution.packing import (
    depthwise_steps,
    pack_depthwise,
    pack_filters,
)
from graphkiln.pipeline.engines.cpu.kernels.integers.packing import ANY_SIZE, MATRIX_ARRAYS, may_dot
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import INT8, INT32
from graphkiln.pipeline.ops.integer_convolution import IntegerConvolution

_MOST_ROWS = c_constant("integer_band.h", "BAND_ROWS")
_BLOCKINGS = (_MOST_ROWS // 4, _MOST_ROWS // 2, _MOST_ROWS)
_SHALLOW = 512  # Up to this depth, half a band stays in the first-level cache with its panel.
_OTHER_BLOCKING = 1.05


def integer_convolution(c: IntegerConvolution, settings: Settings) -> Iterator[Candidate]:
    usual = _MOST_ROWS // 2 if math.prod(_sizes(c)[2:]) <= _SHALLOW else _MOST_ROWS
    for rows in _BLOCKINGS:
        lower = partial(_in_bands, c, settings.target, rows)
        cost = USUAL if rows == usual else _OTHER_BLOCKING * USUAL
        yield Candidate(Choice.of("integer_bands", rows=rows), lower, cost, accuracy=Accuracy.PLAIN)


def integer_depthwise(c: IntegerConvolution, settings: Settings) -> Iterator[Candidate]:
    target = settings.target
    if c.plain.is_depthwise and len(c.axes) <= 2 and _sizes(c)[0] >= target.lanes:
        for pixels in _BLOCKINGS:  # The narrowest keeps a 7x7 window's ring in the cache.
            lower = partial(_in_strips, c, target, pixels)
            yield Candidate(
                Choice.of("integer_depthwise", pixels=pixels),
                lower,
                PREFERRED,
                accuracy=Accuracy.PLAIN,
            )


def _sizes(c: IntegerConvolution) -> list[int]:
    """Return the groups, the filters and the channels of each, and the taps on three axes."""
    sizes = dims.static(
        [*c.filters.weights.shape[:3], *(axis.taps for axis in three_axes(c.plain))]
    )
    assert sizes
    return list(sizes)


def _in_bands(c: IntegerConvolution, target: Target, rows: int) -> Tensor:
    return call_with_ending("integer_convolution", c, band_arguments(c, target, rows))


def band_arguments(
    c: IntegerConvolution, target: Target, rows: int = _MOST_ROWS, *, in_full: bool = False
) -> Arguments:
    """Return `kiln_integer_convolution_arguments` without its ending."""
    groups, filters, channels, *taps = _sizes(c)
    # Narrow groups share a vector of sums.
    merged = max(n for n in range(1, max(target.lanes // filters, 1) + 1) if groups % n == 0)
    groups, filters, channels = groups // merged, filters * merged, channels * merged
    *outer, width = three_axes(c.plain)
    pitches = PITCHES
    fields: dict[str, Field] = {"groups": groups, "filters": filters, "band_rows": rows}
    if groups == 1 and width.dilation == 1 and taps[-1] > 1:
        # In a dense line, a row of the window is one run of memory: a single long tap.
        fields["window.width.pitch"], pitches = channels, (*PITCHES[:-2], None, None)
        channels, taps[-1] = channels * taps[-1], 1
    fields |= window_fields(c.x.shape[0], [*outer, replace(width, taps=taps[-1])])
    image = Operand("input", _padded(c, spare_bytes=-channels % 4), pitches)
    weights = c.filters.weights, merged, math.prod(taps), in_full, target
    arrays = ir.packed_together(MATRIX_ARRAYS, pack_filters, *weights)
    operands = [image, *(Operand(name, array) for name, array in arrays.items())]
    return Arguments(operands, fields | {"channels": channels})


def _padded(c: IntegerConvolution, spare_bytes: int) -> Tensor:
    """Return the image with all that its windows reach, and some more at the end of each line."""
    axes = three_axes(c.plain)
    x = voxels(unsigned(c.x))
    before: list[Dim] = []
    after: list[Dim] = []
    for number, axis in enumerate(axes, 1):
        skipped = dims.maximum(-axis.before, 0)
        x = ir.narrow(x, number, skipped, axis.inputs - skipped)
        end = axis.input(axis.outputs - 1, axis.taps - 1) + 1
        before.append(dims.maximum(axis.before, 0))
        after.append(0 if axis.stays_inside else dims.maximum(end - axis.inputs, 0))
    after[-1] += dims.ceil_div(spare_bytes, dims.typical(c.filters.groups * c.filters.channels))
    return ir.pad(x, [0, *before, 0], [0, *after, 0], unsigned(c.zero_point)[()])


def _in_strips(c: IntegerConvolution, target: Target, pixels: int) -> Tensor:
    channels, _, _, _, *taps = _sizes(c)
    axes = three_axes(c.plain)
    dilations = [axis.dilation for axis in axes[1:]]
    in_words = not may_dot(target) or c.filters.weights.dtype is not INT8
    lane = 2 if in_words else 4
    kinds = dict.fromkeys(("step_places", "weights", "column_sums"), (INT32, ANY_SIZE))
    weights = ir.reshape(c.filters.weights, [channels, *taps])
    arrays = ir.packed_together(kinds, pack_depthwise, weights, dilations, lane)
    operands = [Operand(name, array) for name, array in arrays.items()]
    operands.append(Operand("input", voxels(unsigned(c.x)), PITCHES))
    fields = window_fields(c.x.shape[0], axes)
    fields |= {"channels": channels, "in_words": int(in_words), "strip_pixels": pixels}
    fields["steps"] = len(depthwise_steps(taps, dilations, lane))
    return call_with_ending("integer_depthwise", c, Arguments(operands, fields))
