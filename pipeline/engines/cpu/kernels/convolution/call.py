"""One convolution, and the choice of the kernel that runs it."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Field, Index, Operand, Scalar, Tensor
from graphkiln.pipeline.engines.cpu.kernels.convolution.filters import Filters, packed_filters
from graphkiln.pipeline.engines.cpu.kernels.gemm.call import Part, epilogue_fields, linear
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import Epilogue
from graphkiln.pipeline.engines.cpu.kernels.winograd import packing as winograd
from graphkiln.pipeline.engines.cpu.kernels.winograd.packing import (
    FEW_CHANNELS,
    Extent,
    Form,
    choose_forms,
)
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Shape
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.ops.windows import Axis, positions, read, unless_padding

_AXES = ("depth", "height", "width")
_PITCHES = ("window.image_pitch", *(f"window.{name}.pitch" for name in _AXES), None)
_ABSENT = Axis(inputs=1, outputs=1, taps=1)
_FEW_FILTERS = 4  # One filter of 7 x 32 weights took eight times as long in the direct kernel.
_THIN_MATRIX, _MANY_PIXELS = 128, 1024  # From profiles of ResNet-50 and PP-OCR on Zen 3.
_LIKELY_SIDE = 60  # For a free size. A guess that is too large costs only some partial patches.


@dataclass(frozen=True)
class Convolution:
    """The images, the residual and the result have their channels on axis 1."""

    x: Tensor
    filters: Filters
    axes: Sequence[Axis]
    residual: Tensor | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)

    @property
    def shape(self) -> Shape:
        return (self.x.shape[0], self.filters.count, *(axis.outputs for axis in self.axes))

    @property
    def is_bare(self) -> bool:
        return self.residual is None and self.epilogue == Epilogue()

    @property
    def flops(self) -> Dim:
        return 2 * dims.product((*self.shape, *self.filters.weights.shape[2:]))

    @property
    def is_depthwise(self) -> bool:
        return self.filters.groups != 1 and self.filters.weights.shape[1:3] == (1, 1)

    @property
    def is_product(self) -> bool:
        """Whether it multiplies pixels by one constant matrix, and GEMM does that best."""
        pointwise = all(axis.taps == 1 and axis.stays_inside for axis in self.axes)
        if not (pointwise and self.filters.groups == 1 and self.filters.constant):
            return False
        # Where the weights are small beside the images, the direct kernel prefetches better.
        thinnest = min(dims.typical(self.filters.channels), dims.typical(self.filters.count))
        return (
            thinnest >= _THIN_MATRIX or math.prod(map(likely_side, self.shape[2:])) < _MANY_PIXELS
        )

    @property
    def has_few_filters(self) -> bool:
        """Whether a tile would be mostly padding, and every input is worth multiplying."""
        few = self.filters.groups == 1 and dims.typical(self.filters.count) <= _FEW_FILTERS
        taps = dims.typical_size(axis.taps for axis in self.axes)
        dense = all(axis.stride == 1 for axis in self.axes)
        return few and dense and 1 < taps <= dims.typical(self.filters.channels)

    def lower(self) -> Tensor:
        sizes = dims.static(self.filters.weights.shape)
        fits = self.x.dtype is FLOAT32 and len(self.axes) <= len(_AXES) and sizes and all(sizes)
        if fits and not self.has_few_filters:
            return _multiply(self) if self.is_product else _call_kernel(self)
        if not self.is_bare:
            raise ir.Unsupported("the convolution ends in a generated loop")
        sums = _sum_by_tap(self) if fits else _sum_in_loops(self)
        bias = self.filters.bias
        return sums + ir.reshape(bias, [self.shape[1], *[1] * len(self.axes)]) if bias else sums


def _sum_in_loops(c: Convolution) -> Tensor:
    weights = c.filters.widened(c.x.dtype)

    def term(index: Index, inner: Index) -> Scalar:
        group, filter_ = ir.split_index(index[1], weights.shape[:2])
        place = positions(c.axes, index[2:], inner[1:])
        value = read(c.x, (index[0], group * c.filters.channels + inner[0]), c.axes, place)
        return unless_padding(value, c.axes, place, 0) * weights[(group, filter_, *inner)]

    return ir.reduction("add", c.shape, weights.shape[2:], term)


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

    return ir.reduction("add", c.shape, window, term)


def _twins(c: Convolution) -> list[Tensor]:
    """Return the kernel's result as loops, if it may be folded."""
    if not (ir.is_weight(c.x) and c.is_bare):
        return []
    sums = ir.move_axis(_sum_in_loops(c), 1, -1)
    return [sums + c.filters.bias if c.filters.bias else sums]


def _multiply(c: Convolution) -> Tensor:
    twins, x, filters = _twins(c), c.x, c.filters
    for number, axis in enumerate(c.axes, 2):
        x = ir.narrow(x, number, -axis.before, axis.outputs, axis.stride)
    matrix = ir.transpose(ir.reshape(filters.weights, [filters.count, filters.channels]), [1, 0])
    y = linear(
        ir.move_axis(x, 1, -1),
        [Part(matrix, filters.scales, bias=filters.bias)],
        residual=_residual(c),
        epilogue=c.epilogue,
        item_rows=dims.product(c.shape[2:]),
        twins=twins,
    )
    return ir.move_axis(y, -1, 1)


def _residual(c: Convolution) -> Tensor | None:
    return c.residual and ir.move_axis(ir.broadcast_to(c.residual, c.shape), 1, -1)


@dataclass
class Arguments:
    """Members of `kiln_convolution_arguments`."""

    operands: list[Operand]
    fields: dict[str, Field]

    def __or__(self, more: "Arguments") -> "Arguments":
        return Arguments(self.operands + more.operands, self.fields | more.fields)


def _call_kernel(c: Convolution) -> Tensor:
    arguments = layer_arguments(c)
    if c.is_depthwise:
        kernel, arguments = "depthwise", arguments | image_arguments(c)
    elif forms := _winograd_forms(c):
        kernel, arguments = "winograd", arguments | _winograd_arguments(c, forms)
    else:
        kernel, arguments = "convolution", arguments | image_arguments(c)
    operands, fields = arguments.operands, arguments.fields
    (y,) = ir.call(kernel, operands, [result_of(c)], fields, flops=c.flops, twins=_twins(c))
    return ir.move_axis(y, -1, 1)


def layer_arguments(c: Convolution, prefix: str = "") -> Arguments:
    """Return all but the input and the output. Names begin with `prefix`, here and below."""
    groups, filters, channels = c.filters.weights.shape[:3]
    fields: dict[str, Field] = {"groups": groups, "channels": channels, "filters": filters}
    fields |= _window_fields(c.x.shape[0], _three_axes(c)) | epilogue_fields(c.epilogue)
    operands = [Operand(f"{prefix}weights", packed_filters(c.filters, depthwise=c.is_depthwise))]
    if c.filters.bias:
        operands.append(Operand(f"{prefix}epilogue.bias", c.filters.bias))
    if residual := _residual(c):
        strides = (*[None] * len(c.axes), f"{prefix}epilogue.residual_stride", None)
        operands.append(Operand(f"{prefix}epilogue.residual", residual, strides))
    return Arguments(operands, {prefix + name: value for name, value in fields.items()})


def image_arguments(c: Convolution, prefix: str = "", *, merge_taps: bool = True) -> Arguments:
    """Return the input, and the fields that its form changes."""
    *outer, width = _three_axes(c)
    x = ir.move_axis(ir.unsqueeze(c.x, *range(2, 2 + len(_AXES) - len(c.axes))), 1, -1)
    pitches = [pitch and prefix + pitch for pitch in _PITCHES]
    channels, fields = dims.typical(c.filters.channels), {}
    few = c.filters.groups == 1 and channels < FEW_CHANNELS
    if merge_taps and few and width.taps != 1 and width.dilation == 1:
        # With dense, padded lines, a row of the window is one run of memory: a single long tap.
        x, pitches[-2] = _pad_width(x, width), None
        merged = replace(width, inputs=x.shape[-2], taps=1, before=0)
        fields = _window_fields(x.shape[0], [*outer, merged])
        fields |= {"channels": channels * width.taps, "window.width.pitch": channels}
    operand = Operand(f"{prefix}input", x, tuple(pitches))
    return Arguments([operand], {prefix + name: value for name, value in fields.items()})


def result_of(c: Convolution, prefix: str = "") -> ir.Out:
    """Return the output, which has its channels last."""
    strides = (*[None] * len(c.axes), f"{prefix}output_stride", None)
    return ir.Out(f"{prefix}output", FLOAT32, (c.shape[0], *c.shape[2:], c.shape[1]), strides)


def _three_axes(c: Convolution) -> list[Axis]:
    return [*[_ABSENT] * (len(_AXES) - len(c.axes)), *c.axes]


def _window_fields(images: Dim, axes: Sequence[Axis]) -> dict[str, Field]:
    fields: dict[str, Field] = {"window.images": images}
    for name, a in zip(_AXES, axes, strict=True):
        sizes = {"inputs": a.inputs, "outputs": a.outputs, "taps": a.taps}
        steps = {"stride": a.stride, "dilation": a.dilation, "pad": a.before}
        fields |= {f"window.{name}.{key}": value for key, value in (sizes | steps).items()}
    return fields


def _winograd_forms(c: Convolution) -> tuple[Form, Form] | None:
    if ir.settings().options.plain_arithmetic or c.filters.groups != 1 or len(c.axes) > 2:
        return None
    # The guard needs to know the weights, and rates a pixel without its largest channel.
    if not c.filters.constant or c.filters.channels == 1:
        return None

    def extent(axis: Axis) -> Extent:
        return Extent(
            likely_side(axis.outputs), dims.typical(axis.taps), axis.stride, axis.dilation
        )

    _, height, width = _three_axes(c)
    images = max(dims.low(c.x.shape[0]), 1)
    channels, filters = dims.typical(c.filters.channels), dims.typical(c.filters.count)
    return choose_forms(images, extent(height), extent(width), channels, filters)


def _winograd_arguments(c: Convolution, forms: tuple[Form, Form]) -> Arguments:
    fields: dict[str, Field] = {"least_support": winograd.least_support(forms)}
    for name, form in zip(_AXES[1:], forms, strict=True):
        fields |= {f"{name}_form.{key}": value for key, value in asdict(form).items()}
    weights, lanes = c.filters.weights, ir.settings().target.lanes
    channels = dims.typical(c.filters.channels)
    given = ir.reshape(weights, weights.shape[1:]), c.filters.scales, lanes
    sizes = ir.packed(FLOAT32, [channels + -channels % lanes], winograd.channel_sizes, *given)
    own = Arguments([Operand("channel_sizes", sizes)], fields)
    return image_arguments(c, merge_taps=False) | own


def likely_side(side: Dim) -> int:
    return min(max(_LIKELY_SIDE, dims.typical(side)), dims.high(side))


def _pad_width(x: Tensor, width: Axis) -> Tensor:
    if width.stays_inside:
        return x
    length = (width.outputs - 1) * width.stride + width.taps

    def element(*index: Dim) -> Scalar:
        place = index[-2] - width.before
        value = x[(*index[:-2], dims.clamp(place, 0, width.inputs - 1), index[-1])]
        return ir.where(ir.within(place, width.inputs), value, 0)

    return ir.Map((*x.shape[:-2], length, x.shape[-1]), element)
