"""Convolutions in a row that run as one call, a line of the image at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.fused.convolution import Layer
from graphkiln.pipeline.engines.cpu.kernels.chain.call import Chain
from graphkiln.pipeline.engines.fused import Fused, T
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.ops.convolution import Convolution


@dataclass(frozen=True)
class Link(Generic[T]):
    layer: Layer[T]
    residual_distance: int = 0  # If not 0, it adds the result of the layer so many before it.


@dataclass(frozen=True)
class ConvChain(Fused[T], widen=False):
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
