"""Convolution, pooling, normalisation and resizing."""

from collections.abc import Callable, Sequence
from typing import Any

from graphkiln.pipeline.codegen.ir import Unsupported
from graphkiln.pipeline.formats.tensorflow.translate.builder import (
    Builder,
    ints,
    known_sizes,
    to_first,
)
from graphkiln.pipeline.formats.tensorflow.translate.registry import translation
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import Value

Ints = Sequence[int]

_NORM_OUTPUTS = ("y", "batch_mean", "batch_variance", *(f"reserve_space_{n}" for n in (1, 2, 3)))


class _Layout:
    """Puts an operator's channels first, if its `data_format` has them last."""

    def __init__(self, b: Builder, data_format: str, rank: int) -> None:
        if data_format not in ("NHWC", "NDHWC", "NCHW", "NCDHW") or rank < 3:
            raise Unsupported(f"its layout {data_format} is not supported at rank {rank}")
        self._b, self._last = b, data_format.endswith("C")
        self.order = to_first(rank) if self._last else list(range(rank))

    def apply(self, x: Value, function: Callable[[Value], Value]) -> Value:
        result = function(self._b.transpose(x, self.order))
        return self._b.channels_last(result) if self._last else result

    def spatial(self, values: Ints, what: str, neutral: int = 1) -> list[int]:
        if values and len(values) != len(self.order):
            raise Unsupported(f"its {what} is for {len(values)} axes, not {len(self.order)}")
        listed = [values[axis] if values else neutral for axis in self.order]
        if listed[:2] != [neutral, neutral]:
            raise Unsupported(f"its {what} is along the batch or the channels")
        return listed[2:]

    def padding(self, padding: str, explicit: Ints) -> dict[str, Any]:
        if padding != "EXPLICIT":
            return {"auto_pad": {"SAME": "SAME_UPPER"}.get(padding, padding)}
        return {
            "pads": [n for side in (0, 1) for n in self.spatial(explicit[side::2], "padding", 0)]
        }


@translation("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolve(
    b: Builder,
    x: Value,
    filters: Value,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    dilations: Ints = (),
    data_format: str = "NHWC",
) -> Value:
    layout = _Layout(b, data_format, x.rank)
    *window, depth, count = filters.shape
    channels = x.shape[layout.order[1]]
    # Where the channels are a free dimension, any other count than the filters' fails the run.
    groups = channels // depth if isinstance(channels, int) else 1
    if b.node.op == "DepthwiseConv2dNative":
        filters, groups = b.reshape(filters, [*window, 1, depth * count]), depth
    attributes = {
        "strides": layout.spatial(strides, "stride"),
        "dilations": layout.spatial(dilations, "dilation"),
        "group": groups,
        **layout.padding(padding, explicit_paddings),
    }
    weights = b.transpose(filters, [x.rank - 1, x.rank - 2, *range(x.rank - 2)])
    return layout.apply(x, lambda image: b.op("Conv", image, weights, **attributes))


@translation("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def convolve_transposed(
    b: Builder,
    shape: Value,
    filters: Value,
    x: Value,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    dilations: Ints = (),
    data_format: str = "NHWC",
) -> Value:
    layout = _Layout(b, data_format, x.rank)
    strides, gaps = layout.spatial(strides, "stride"), layout.spatial(dilations, "dilation")
    sizes = known_sizes(shape, "output shape")
    if padding == "EXPLICIT" or len(sizes) != x.rank or sizes[layout.order[1]] != filters.shape[-2]:
        raise Unsupported("it has explicit padding or groups")
    before, after, extra = [], [], []
    for axis, window, stride, gap in zip(
        layout.order[2:], filters.shape, strides, gaps, strict=False
    ):
        excess = (x.shape[axis] - 1) * stride + (window - 1) * gap + 1 - sizes[axis]
        if not isinstance(excess, int) or excess <= -stride or (excess > 0 and padding == "VALID"):
            raise Unsupported("its output's size does not follow from its input's")
        before.append(max(excess, 0) // 2)
        after.append(max(excess, 0) - before[-1])
        extra.append(max(-excess, 0))
    attributes = {
        "strides": strides,
        "dilations": gaps,
        "pads": before + after,
        "output_padding": extra,
    }
    weights = b.transpose(filters, [x.rank - 1, x.rank - 2, *range(x.rank - 2)])
    return layout.apply(x, lambda image: b.op("ConvTranspose", image, weights, **attributes))


@translation("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(
    b: Builder,
    x: Value,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
) -> Value:
    layout = _Layout(b, data_format, x.rank)
    attributes = {
        "kernel_shape": layout.spatial(ksize, "window"),
        "whole_windows": 1,
        "strides": layout.spatial(strides, "stride"),
        **layout.padding(padding, explicit_paddings),
    }
    op = "MaxPool" if b.node.op.startswith("Max") else "AveragePool"

    def pooled(image: Value) -> Value:
        margins = op == "MaxPool" and padding == "VALID" and _idle_margins(b, image)
        if margins and max(margins[1]) < min(attributes["kernel_shape"]):
            return b.op(op, margins[0], **attributes | {"auto_pad": "NOTSET", "pads": margins[1]})
        return b.op(op, image, **attributes)

    return layout.apply(x, pooled)


def _idle_margins(b: Builder, image: Value) -> tuple[Value, list[int]] | None:
    """Zeros around a Relu's result never win a maximum. Return that result, and their widths."""
    pad = b.maker(image, "Pad")
    if not pad or pad.optional_input(2) or not b.maker(pad.inputs[0], "Relu"):
        return None
    amounts, rank = ints(pad.input(1), "padding") if pad.input(1).constant else [1], image.rank
    if any(amounts[:2] + amounts[rank : rank + 2]):
        return None
    return pad.input(0), amounts[2:rank] + amounts[rank + 2 :]


@translation("BiasAdd", "BiasAddV1")
def add_bias(b: Builder, x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    if data_format != "NHWC":
        return b.op("Add", x, b.reshape(bias, [*bias.shape, *[1] * (x.rank - 2)]))
    planar = b.all_channels_first([x, bias])
    return b.channels_last(b.op("Add", *planar)) if planar else b.op("Add", x, bias)


@translation("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", outputs=_NORM_OUTPUTS)
def batch_norm(
    b: Builder,
    x: Value,
    scale: Value,
    offset: Value,
    *statistics: Value,
    epsilon: float = 1e-4,
    is_training: bool = True,
    exponential_avg_factor: float = 1.0,  # It changes only the later outputs.
    data_format: str = "NHWC",
) -> Value:
    def with_own_statistics(image: Value) -> Value:
        """Keras 2's LayerNormalization runs this way, with each row as a channel."""
        axes, wide = [0, *range(2, x.rank)], b.cast(image, scale.dtype)
        centred = b.op("Sub", wide, b.op("ReduceMean", wide, axes))
        variance = b.op("ReduceMean", b.op("Mul", centred, centred), axes)
        normal = b.op("Div", centred, b.op("Sqrt", b.op("Add", variance, epsilon)))
        factor, shift = (b.reshape(v, [*v.shape, *[1] * (x.rank - 2)]) for v in (scale, offset))
        return b.cast(b.op("Add", b.op("Mul", normal, factor), shift), x.dtype)

    def with_given_statistics(image: Value) -> Value:
        return b.op("BatchNormalization", image, scale, offset, *statistics, epsilon=epsilon)

    normalise = with_own_statistics if is_training else with_given_statistics
    return _Layout(b, data_format, x.rank).apply(x, normalise)


@translation("Softmax", "LogSoftmax")
def softmax(b: Builder, x: Value) -> Value:
    return b.op(b.node.op, x, axis=-1)


@translation("LRN")
def local_response_norm(
    b: Builder,
    x: Value,
    *,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
) -> Value:
    size = 2 * depth_radius + 1
    planar = b.op("LRN", b.channels_first(x), size=size, bias=bias, alpha=alpha * size, beta=beta)
    return b.channels_last(planar)


@translation("DepthToSpace", "SpaceToDepth")
def regroup_depth(b: Builder, x: Value, *, block_size: int, data_format: str = "NHWC") -> Value:
    layout = _Layout(b, data_format, x.rank)
    return layout.apply(x, lambda image: b.op(b.node.op, image, blocksize=block_size))


@translation("ResizeBilinear", "ResizeNearestNeighbor")
def resize(
    b: Builder,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    flags = {"align_corners": int(align_corners), "half_pixel_centers": int(half_pixel_centers)}
    op = b.node.op.removesuffix("Neighbor")
    image = b.cast(b.channels_first(x), FLOAT32 if op == "ResizeBilinear" else x.dtype)
    return b.channels_last(b.own(op, image, size, **flags))
