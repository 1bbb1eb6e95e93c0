"""`kiln_convolution_arguments`, which all the convolution kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Field, Operand, Scalar, Tensor
from graphkiln.pipeline.engines.cpu.kernels.convolution.packing import packed_filters
from graphkiln.pipeline.engines.cpu.kernels.subnormals.lifting import find_tiny_weights
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import epilogue_fields
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT32
from graphkiln.pipeline.ops.convolution import Convolution
from graphkiln.pipeline.ops.windows import Axis

_AXES = ("depth", "height", "width")
PITCHES = ("window.image_pitch", *(f"window.{name}.pitch" for name in _AXES), None)
_ABSENT = Axis(inputs=1, outputs=1, taps=1)
FEW_CHANNELS = 8  # With fewer, the direct kernel takes a whole row of the window as one tap.
_LIKELY_SIDE = 60  # For a free size. A guess that is too large costs only some partial patches.
_LIKELY_LENGTH = 240  # The same where it is the only axis, as with sound.


def residual(c: Convolution) -> Tensor | None:
    return c.residual and ir.move_axis(ir.broadcast_to(c.residual, c.shape), 1, -1)


@dataclass
class Arguments:
    operands: list[Operand]
    fields: dict[str, Field]

    def __or__(self, more: "Arguments") -> "Arguments":
        return Arguments(self.operands + more.operands, self.fields | more.fields)


def call(kernel: str, c: Convolution, given: Arguments) -> Tensor:
    (y,) = ir.call(kernel, given.operands, [result(c)], given.fields, flops=c.flops)
    return ir.move_axis(y, -1, 1)


def layer(
    c: Convolution, target: Target, prefix: str = "", *, depthwise: bool = False
) -> Arguments:
    """Return all but the input and the output. Names begin with `prefix`, here and below."""
    operands = [Operand(f"{prefix}weights", packed_filters(c.filters, target, depthwise=depthwise))]
    if c.filters.constant:
        verdict = ir.packed(INT32, [1], find_tiny_weights, c.filters.weights, c.filters.scales)
        operands.append(Operand(f"{prefix}tiny_weights", verdict))
    return Arguments(operands, {}) | without_weights(c, prefix)


def without_weights(c: Convolution, prefix: str = "") -> Arguments:
    """Return the sizes and the epilogue."""
    groups, filters, channels = c.filters.weights.shape[:3]
    fields: dict[str, Field] = {"groups": groups, "channels": channels, "filters": filters}
    fields |= window_fields(c.x.shape[0], three_axes(c)) | epilogue_fields(c.epilogue)
    operands = []
    if c.filters.bias:
        operands.append(Operand(f"{prefix}epilogue.bias", c.filters.bias))
    if term := residual(c):
        strides = (*[None] * len(c.axes), f"{prefix}epilogue.residual_stride", None)
        operands.append(Operand(f"{prefix}epilogue.residual", term, strides))
    return Arguments(operands, {prefix + name: value for name, value in fields.items()})


def image(c: Convolution, prefix: str = "", *, merge_taps: bool = True) -> Arguments:
    """Return the input, and the fields that its form changes."""
    *outer, width = three_axes(c)
    x = channels_last(c)
    pitches = [pitch and prefix + pitch for pitch in PITCHES]
    channels, fields = dims.typical(c.filters.channels), {}
    few = c.filters.groups == 1 and channels < FEW_CHANNELS
    if merge_taps and few and width.taps != 1 and width.dilation == 1:
        # With dense, padded lines, a row of the window is one run of memory: a single long tap.
        x, pitches[-2] = _pad_width(x, width), None
        merged = replace(width, inputs=x.shape[-2] - width.taps + 1, taps=1, before=0)
        fields = window_fields(x.shape[0], [*outer, merged])
        fields |= {"channels": channels * width.taps, "window.width.pitch": channels}
    operand = Operand(f"{prefix}input", x, tuple(pitches))
    return Arguments([operand], {prefix + name: value for name, value in fields.items()})


def result(c: Convolution, prefix: str = "") -> ir.Out:
    """Return the output, which has its channels last."""
    strides = (*[None] * len(c.axes), f"{prefix}output_stride", None)
    return ir.Out(f"{prefix}output", FLOAT32, (c.shape[0], *c.shape[2:], c.shape[1]), strides)


def channels_last(c: Convolution) -> Tensor:
    """Return the input with three axes between its images and its channels."""
    return ir.move_axis(ir.unsqueeze(c.x, *range(2, 2 + len(_AXES) - len(c.axes))), 1, -1)


def three_axes(c: Convolution) -> list[Axis]:
    return [*[_ABSENT] * (len(_AXES) - len(c.axes)), *c.axes]


def window_fields(images: Dim, axes: Sequence[Axis]) -> dict[str, Field]:
    fields: dict[str, Field] = {"window.images": images}
    for name, a in zip(_AXES, axes, strict=True):
        sizes = {"inputs": a.inputs, "outputs": a.outputs, "taps": a.taps}
        spacing = {"stride": a.stride, "dilation": a.dilation, "pad": a.before}
        fields |= {f"window.{name}.{key}": value for key, value in (sizes | spacing).items()}
    return fields


def likely_side(side: Dim, rank: int = 2) -> int:
    """Guess the size of one of an image's `rank` axes."""
    guess = _LIKELY_LENGTH if rank == 1 else _LIKELY_SIDE
    return min(max(guess, dims.typical(side)), dims.high(side))


def _pad_width(x: Tensor, width: Axis) -> Tensor:
    if width.stays_inside:
        return x
    length = (width.outputs - 1) * width.stride + width.taps

    def element(*index: Dim) -> Scalar:
        place = index[-2] - width.before
        value = x[(*index[:-2], dims.clamp(place, 0, width.inputs - 1), index[-1])]
        return ir.where(ir.within(place, width.inputs), value, 0)

    return ir.Map((*x.shape[:-2], length, x.shape[-1]), element)
