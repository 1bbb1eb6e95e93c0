"""Convolutions in a row that run as one call, a line of the image at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.fused.convolution import Layer
from graphkiln.pipeline.engines.cpu.kernels.convolution.call import (
    Arguments,
    Convolution,
    image_arguments,
    layer_arguments,
    result_of,
)
from graphkiln.pipeline.engines.fused import Fused, T
from graphkiln.pipeline.graph.dtypes import FLOAT32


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
        arguments = Arguments([], {"count": len(self.links)})
        for number, link in enumerate(self.links):
            layer = link.layer.on(x)
            assert isinstance(layer, Convolution)
            layers.append(layer)
            arguments |= layer_arguments(layer, f"layers[{number}].a.")
            arguments.fields[f"layers[{number}].is_depthwise"] = int(layer.is_depthwise)
            arguments.fields[f"layers[{number}].residual_distance"] = link.residual_distance
            x = ir.full(layer.shape, 0, FLOAT32)  # The next layer takes only its shape.
        arguments |= image_arguments(layers[0], "layers[0].a.")
        out = result_of(layers[-1], f"layers[{len(layers) - 1}].a.")
        flops = sum(layer.flops for layer in layers)
        (y,) = ir.call("chain", arguments.operands, [out], arguments.fields, flops=flops)
        return ir.move_axis(y, -1, 1)
