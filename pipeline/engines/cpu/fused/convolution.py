"""A convolution with what comes before and after it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernels.convolution.call import Convolution
from graphkiln.pipeline.engines.cpu.kernels.convolution.filters import Filters
from graphkiln.pipeline.engines.cpu.kernels.convolution.phases import TransposedConvolution
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import Epilogue
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.convolution import checked_filters, transposed_axes
from graphkiln.pipeline.ops.operands import as_weight
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.windows import Ints, Window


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
    filters = checked_filters(x, w, bias, group, bool(transposed))
    if scales:
        filters = replace(filters, scales=_per_filter(scales, filters))
    filters = _fold(filters, folds, terms, epsilons)
    ending = Epilogue.of(epilogue)
    if transposed:
        axes = transposed_axes(window, x.shape[2:], output_padding, output_shape)
        return TransposedConvolution(x, filters, axes, ending)
    return Convolution(x, filters, window.slide(x.shape[2:]), residual, ending)


@lowering("FusedConv", domain=OWN_DOMAIN, widen=False)
@wraps(fused_layer, assigned=())  # The registry then sees its attributes.
def fused_convolution(*inputs: Any, **attributes: Any) -> Tensor:
    return fused_layer(*inputs, **attributes).lower()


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
