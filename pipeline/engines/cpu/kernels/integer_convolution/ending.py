"""The Python side of requantize.h, and the result of both integer convolutions."""

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Field, Operand, Tensor
from graphkiln.pipeline.engines.cpu.kernels.convolution.arguments import Arguments
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import epilogue_fields
from graphkiln.pipeline.graph.dtypes import INT8, INT32, UINT8
from graphkiln.pipeline.ops.integer_convolution import IntegerConvolution
from graphkiln.pipeline.ops.operands import as_weight

_AXES = ("image", "depth", "height", "width")


def unsigned(codes: Tensor) -> Tensor:
    """Shift signed bytes by 128, which keeps their differences."""
    if codes.dtype is not INT8:
        return codes
    return (codes.cast(INT32) + 128).cast(UINT8)


def voxels(image: Tensor) -> Tensor:
    """Give an image three axes, and its channels last."""
    return ir.move_axis(ir.unsqueeze(image, *range(2, 7 - image.rank)), 1, -1)


def call_with_ending(kernel: str, c: IntegerConvolution, given: Arguments) -> Tensor:
    ((dtype, shape),) = c.results()
    given |= _ending(c)
    if c.residual:
        term = voxels(ir.broadcast_to(unsigned(c.residual), shape))
        given.operands.append(Operand("ending.term", term, _pitches("term")))
    absent = [1] * (5 - len(shape))
    layout = (shape[0], *absent, *shape[2:], shape[1])
    # Only the depthwise kernel may compute an element twice, and so read its term twice.
    overwrites = "" if kernel == "integer_depthwise" else "ending.term"
    out = ir.Out("ending.output", dtype, layout, _pitches("output"), overwrites)
    (y,) = ir.call(kernel, given.operands, [out], given.fields, flops=c.plain.flops)
    return ir.Map(shape, lambda n, k, *pixel: y[(n, *[0] * len(absent), *pixel, k)])


def _pitches(name: str) -> tuple[str | None, ...]:
    return (*(f"{name}_pitches.{axis}" for axis in _AXES), None)


def _ending(c: IntegerConvolution) -> Arguments:
    q = c.requantization
    by_filter = {"offsets": c.offsets, "scales": c.filters.scales, "epilogue.bias": c.filters.bias}
    by_filter |= {"early_bias": q.early_bias, "term_scales": q.residual_scales}
    fields: dict[str, Field] = epilogue_fields(c.epilogue)
    if c.residual:
        fields["term_zero_point"] = q.residual_zero_point + 128 * (c.residual.dtype is INT8)
    for name, rounding in (("early", q.early), ("last", q.last)):
        if rounding:
            by_filter[f"{name}.scales"], codes = rounding.scales, rounding.codes
            fields |= {f"{name}.least": codes.least, f"{name}.most": codes.most}
            fields[f"{name}.zero_point"] = codes.zero_point
    arrays = {name: _for_each_filter(c, x) for name, x in by_filter.items() if x}
    arrays["input_zero_point"] = _stored(unsigned(c.zero_point), c.zero_point)
    if c.scale:
        arrays["input_scale"] = _stored(c.scale, c.scale)
    if q.last and q.table:
        by_bits = np.roll(q.table, 128 * q.last.codes.signed)
        arrays["table"] = ir.constant(by_bits, UINT8)
    operands = [Operand(f"ending.{name}", array) for name, array in arrays.items()]
    return Arguments(operands, {f"ending.{name}": value for name, value in fields.items()})


def _for_each_filter(c: IntegerConvolution, values: Tensor) -> Tensor:
    """Repeat one number, or one for each channel where a filter is a channel's phase."""
    flat, count = ir.reshape(values, [values.size]), c.filters.count
    if values.size in (1, count):
        return as_weight(ir.broadcast_to(flat, [count]), values)
    filters, share = c.filters.weights.shape[1], values.size // c.filters.groups
    return as_weight(ir.Map([count], lambda n: flat[(n // filters * share + n % share,)]), values)


def _stored(x: Tensor, source: Tensor) -> Tensor:
    """Keep a constant of one element in memory; as a literal it would need a loop to store it."""
    return as_weight(ir.reshape(x, [1]), source)
