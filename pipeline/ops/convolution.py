"""Convolution and its transpose. float32 calls the kernel library; other types run as loops."""

from collections.abc import Sequence

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.engines.cpu.kernels.convolution.call import Convolution
from graphkiln.pipeline.engines.cpu.kernels.convolution.filters import Filters
from graphkiln.pipeline.engines.cpu.kernels.convolution.phases import TransposedConvolution
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import Epilogue
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.windows import Axis, Ints, Window, per_axis


@lowering("Conv", widen=False)
def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.of_filters(x, w, kernel_shape, strides, dilations, pads, auto_pad)
    filters = checked_filters(x, w, bias, group)
    return Convolution(_wide(x), filters, window.slide(x.shape[2:])).lower().cast(x.dtype)


@lowering("ConvTranspose", widen=False)
def transposed_convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.of_filters(x, w, kernel_shape, strides, dilations, pads, auto_pad)
    axes = transposed_axes(window, x.shape[2:], output_padding, output_shape)
    filters = checked_filters(x, w, bias, group, transposed=True)
    return TransposedConvolution(_wide(x), filters, axes, Epilogue()).lower().cast(x.dtype)


def _wide(x: Tensor) -> Tensor:
    return x.cast(x.dtype.wide) if x.dtype.is_float else x


def checked_filters(
    x: Tensor, w: Tensor, bias: Tensor | None, groups: int, transposed: bool = False
) -> Filters:
    if groups < 1:
        raise Invalid(f"it has {groups} groups")
    ir.require(-(w.shape[0] % groups), f"its weights do not divide into {groups} groups")
    share = w.shape[0] // groups
    split = ir.Map((groups, share, *w.shape[1:]), lambda g, n, *rest: w[(g * share + n, *rest)])
    grouped = ir.move_axis(split, 1, 2) if transposed else split
    filters = Filters(grouped, bias and _wide(bias), constant=ir.is_weight(w))
    ir.require_equal(x.shape[1], groups * grouped.shape[2], "its input's and weights' channels")
    if bias:
        ir.require_equal(bias.rank, 1, "the ranks of its bias and of a vector")
        ir.require_equal(bias.shape[0], filters.count, "the numbers of its biases and filters")
    return filters


def transposed_axes(
    window: Window, sizes: Sequence[Dim], output_padding: Ints, output_shape: Ints
) -> list[Axis]:
    """Return the axes of the convolution whose transpose this is: `inputs` are the results."""
    extras = per_axis("output_padding", output_padding, len(sizes), least=0)
    wanted = output_shape and per_axis(
        "output_shape", output_shape[-len(sizes) :], len(sizes), least=1
    )
    axes = []
    for axis, size in enumerate(sizes):
        stride = window.strides[axis]
        whole = (size - 1) * stride + window.reach(axis) + extras[axis]
        if wanted:
            length: Dim = wanted[axis]
            before, _ = window.split(dims.maximum(whole - length, 0))
        else:
            cut = dims.maximum(whole - size * stride, 0)
            before, after = window.split(cut) if window.keeps_size else window.padding(axis, size)
            length = whole - before - after
        ir.require(dims.minimum(size, length) - 1, f"it is empty on axis {axis + 2}")
        axes.append(Axis(length, size, window.taps[axis], stride, window.dilations[axis], before))
    return axes
