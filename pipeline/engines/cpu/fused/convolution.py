"""Convolutions with what comes before and after them: alone, or in a chain."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernels.chain.call import Chain
from graphkiln.pipeline.engines.cpu.kernels.convolution.call import has_few_filters
from graphkiln.pipeline.engines.fused import Fused, T
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.ops import convolution
from graphkiln.pipeline.ops.convolution import Convolution, Filters, checked_filters
from graphkiln.pipeline.ops.epilogues import NO_EPILOGUE, Epilogue
from graphkiln.pipeline.ops.operands import as_weight
from graphkiln.pipeline.ops.transposed_convolution import TransposedConvolution, transposed_axes
from graphkiln.pipeline.ops.windows import Ints


@dataclass(frozen=True)
class Geometry(convolution.Geometry):
    """The attributes of Conv and of ConvTranspose."""

    output_padding: Ints = ()
    output_shape: Ints = ()


@dataclass(frozen=True)
class Fold(Generic[T]):
    """An Add, Sub, Mul, Div or BatchNormalization that goes into the weights and the bias."""

    op: str
    term: T  # Has one element, or one for each filter. For BatchNormalization, its scale.
    shift: T | None = None  # The rest are BatchNormalization's alone.
    mean: T | None = None
    variance: T | None = None
    epsilon: float = 1e-5


@dataclass(frozen=True)
class Layer(Generic[T]):
    """A convolution without its input, then the folds, then a residual and an epilogue."""

    geometry: Geometry
    weights: T  # Perhaps of a narrow type. They stand for themselves times each filter's scale.
    bias: T | None = None
    residual: T | None = None
    scales: T | None = None
    folds: Sequence[Fold[T]] = ()
    epilogue: Epilogue = NO_EPILOGUE
    transposed: bool = False

    def on(self: "Layer[Tensor]", x: Tensor) -> Convolution | TransposedConvolution:
        geometry, sizes = self.geometry, x.shape[2:]
        window = geometry.window(x, self.weights)
        filters = checked_filters(x, self.weights, self.bias, geometry.group, self.transposed)
        if self.scales:
            filters = replace(filters, scales=_per_filter(self.scales, filters))
        if self.folds:
            filters = _fold(filters, self.folds)
        if self.transposed:
            axes = transposed_axes(window, sizes, geometry.output_padding, geometry.output_shape)
            return TransposedConvolution(x, filters, axes)
        return Convolution(x, filters, window.slide(sizes), self.residual, self.epilogue)


@dataclass(frozen=True)
class FusedConv(Fused[T], widen=False):
    x: T
    layer: Layer[T]

    def lower(self: "FusedConv[Tensor]") -> Tensor:
        def finish(c: Convolution) -> Tensor:
            whole = replace(c, epilogue=self.layer.epilogue)
            if has_few_filters(whole):  # Its best method has no epilogue.
                whole.require_bare()
            return whole.lower()

        c = self.layer.on(self.x)
        return finish(c) if isinstance(c, Convolution) else c.lower(finish)


@dataclass(frozen=True)
class Link(Generic[T]):
    layer: Layer[T]
    residual_distance: int = 0  # If not 0, it adds the result of the layer so many before it.


@dataclass(frozen=True)
class ConvChain(Fused[T], widen=False):
    """Convolutions in a row that run as one call, a line of the image at a time."""

    x: T
    links: Sequence[Link[T]]

    def lower(self: "ConvChain[Tensor]") -> Tensor:
        x, layers = self.x, []
        for link in self.links:
            layer = link.layer.on(x)
            assert isinstance(layer, Convolution)
            layers.append(layer)
            x = ir.full(layer.shape, 0, FLOAT32)  # The next layer takes only its shape.
        return ir.solve(Chain(layers, [link.residual_distance for link in self.links]))


def _per_filter(term: Tensor, filters: Filters) -> Tensor:
    return ir.broadcast_to(ir.reshape(term, [term.size]), [filters.count])


def _fold(filters: Filters, folds: Sequence[Fold[Tensor]]) -> Filters:
    scales, bias = filters.scales, filters.bias or ir.full([filters.count], 0, FLOAT32)
    for fold in folds:
        term = _per_filter(fold.term, filters)
        if fold.op in ("Add", "Sub"):
            bias = bias + term if fold.op == "Add" else bias - term
            continue
        if fold.shift and fold.mean and fold.variance:
            factor = term / ir.sqrt(fold.variance + fold.epsilon)
            bias = (bias - fold.mean) * factor + fold.shift
        elif fold.op == "Mul":
            factor, bias = term, bias * term
        else:  # Over zeros the bias is the whole result, so it is truly divided.
            factor, bias = 1 / term, bias / term
        scales = scales * factor if scales else factor
    return replace(filters, scales=scales, bias=as_weight(bias))
