"""Convolutions in a row that run as one call, a line of the image at a time."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.fused.convolution import fused_layer
from graphkiln.pipeline.engines.cpu.kernels.convolution.call import (
    Arguments,
    Convolution,
    image_arguments,
    layer_arguments,
    result_of,
)
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.registry import lowering


@lowering("ConvChain", domain=OWN_DOMAIN, widen=False)
def convolution_chain(
    x: Tensor,
    *operands: Any,
    counts: Sequence[int],
    attributes: Sequence[Sequence[tuple[str, Any]]],
    residual_distances: Sequence[int],
) -> Tensor:
    """Each layer is a FusedConv with its `attributes`, and `count` operands after its input.

    One with a residual distance adds the result of the layer so many before it.
    """
    remaining, layers = iter(operands), []
    for count, pairs in zip(counts, attributes, strict=True):
        layer = fused_layer(x, *islice(remaining, count), **dict(pairs))
        assert isinstance(layer, Convolution)
        layers.append(layer)
        x = ir.full(layer.shape, 0, FLOAT32)  # The next layer takes only its shape.

    arguments = Arguments([], {"count": len(layers)})
    for number, (layer, distance) in enumerate(zip(layers, residual_distances, strict=True)):
        arguments |= layer_arguments(layer, f"layers[{number}].a.")
        arguments.fields[f"layers[{number}].is_depthwise"] = int(layer.is_depthwise)
        arguments.fields[f"layers[{number}].residual_distance"] = distance
    arguments |= image_arguments(layers[0], "layers[0].a.")
    out = result_of(layers[-1], f"layers[{len(layers) - 1}].a.")
    flops = sum(layer.flops for layer in layers)
    (y,) = ir.call("chain", arguments.operands, [out], arguments.fields, flops=flops)
    return ir.move_axis(y, -1, 1)
