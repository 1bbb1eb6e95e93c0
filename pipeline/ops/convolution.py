"""Convolution and its transpose. float32 calls the kernel library; other types run as loops."""

from collections.abc import Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.engines.cpu.kernels.convolution.call import Convolution
from graphkiln.pipeline.engines.cpu.kernels.convolution.filters import Filters
from graphkiln.pipeline.engines.cpu.kernels.convolution.phases import TransposedConvolution
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import Epilogue
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.operands import as_weight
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
    filters = _filters(x, w, bias, group)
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
    axes = _spread(window, x.shape[2:], output_padding, output_shape)
    filters = _filters(x, w, bias, group, transposed=True)
    return TransposedConvolution(_wide(x), filters, axes, Epilogue()).lower().cast(x.dtype)


def fused_layer(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    scales: Tensor | None,
    *terms: Tensor,
    transposed: int = 0,
    folds: Sequence[str] = (),
    epsilons: Sequence[float] = (),
    epilogue: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Convolution | TransposedConvolution:
    """Either operator, then the `folds` with their `terms`, then a residual and an epilogue.

    The weights may be of a narrow type, and stand for themselves times each filter's `scales`.
    """
    window = Window.of_filters(x, w, kernel_shape, strides, dilations, pads, auto_pad)
    filters = _filters(x, w, bias, group, bool(transposed))
    if scales:
        filters = replace(filters, scales=_per_filter(scales, filters))
    filters = _fold(filters, folds, terms, epsilons)
    ending = Epilogue.of(epilogue)
    if transposed:
        axes = _spread(window, x.shape[2:], output_padding, output_shape)
        return TransposedConvolution(x, filters, axes, ending)
    return Convolution(x, filters, window.slide(x.shape[2:]), residual, ending)


@lowering("FusedConv", domain=OWN_DOMAIN, widen=False)
@wraps(fused_layer, assigned=())  # The registry then sees its attributes.
def fused_convolution(*inputs: Any, **attributes: Any) -> Tensor:
    return fused_layer(*inputs, **attributes).lower()


def _wide(x: Tensor) -> Tensor:
    return x.cast(x.dtype.wide) if x.dtype.is_float else x


def _filters(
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


def _spread(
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


def _per_filter(term: Tensor, filters: Filters) -> Tensor:
    return ir.broadcast_to(ir.reshape(term, [term.size]), [filters.count])


def _fold(
    filters: Filters, folds: Sequence[str], terms: Sequence[Tensor], epsilons: Sequence[float]
) -> Filters:
    """Fold in the operators that follow. Each term has one element, or one for each filter."""
    if not folds:
        return filters
    vectors = (_per_filter(term, filters) for term in terms)
    remaining = iter(epsilons)
    scales, bias = filters.scales, filters.bias or ir.full([filters.count], 0, FLOAT32)
    for op in folds:
        term = next(vectors)
        if op in ("Add", "Sub"):
            bias = bias + term if op == "Add" else bias - term
            continue
        if op == "BatchNormalization":
            shift, mean, variance = next(vectors), next(vectors), next(vectors)
            factor = term / ir.sqrt(variance + next(remaining))
            bias = (bias - mean) * factor + shift
        elif op == "Mul":
            factor, bias = term, bias * term
        else:  # Over zeros the bias is the whole result, so it is truly divided.
            factor, bias = 1 / term, bias / term
        scales = scales * factor if scales else factor
    return replace(filters, scales=scales, bias=as_weight(bias))
