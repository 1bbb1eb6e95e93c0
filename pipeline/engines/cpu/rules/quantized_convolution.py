"""Runs the convolutions of a statically quantized model on its bytes."""

from dataclasses import replace

from graphkiln.pipeline.engines.cpu.fused.convolution import Geometry, Layer
from graphkiln.pipeline.engines.cpu.fused.quantized_convolution import QuantizedConv
from graphkiln.pipeline.engines.cpu.patterns.epilogues import match_tail
from graphkiln.pipeline.engines.cpu.patterns.quantized import (
    BYTES,
    match_requantization,
    refuse_integer_product,
    scaled_axis,
)
from graphkiln.pipeline.engines.rule import Fuse, Refuse, fusion, producer
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import Node


@fusion("Conv")
def quantized_convolution(conv: Node) -> Fuse | Refuse | None:
    """Convolve a dequantized image with dequantized filters as integers."""
    images, filters = (producer(value, "DequantizeLinear") for value in conv.inputs[:2])
    if not (images and filters and all(value.is_weight for value in filters.reads)):
        return None
    weights, scales, bias = filters.input(0), filters.input(1), conv.optional_input(2)
    if refusal := refuse_integer_product(images, dims.product(weights.shape[1:])):
        return refusal
    if weights.dtype not in BYTES or scales.rank > 1 or scaled_axis(filters) not in (None, 0):
        return Refuse("its weights are not 8 bits with at most one scale for each filter")
    if {scales.dtype, conv.output.dtype} != {FLOAT32}:
        return None
    tail = match_tail(conv.output, 1 - conv.output.rank, bias=bias is None)
    covers = [images, filters, conv, *tail.covers]
    layer = Layer(Geometry(**conv.attributes), weights, bias or tail.bias, tail.residual, scales)
    rounding = match_requantization(tail)
    operator = QuantizedConv(
        x=images.input(0),
        x_scale=images.input(1),
        x_zero_point=images.optional_input(2),
        layer=layer if rounding else replace(layer, epilogue=tail.epilogue),
        w_zero_point=filters.optional_input(2),
        factor=rounding.factor if rounding else 1.0,
        codes=rounding.codes if rounding else None,
    )
    return Fuse(operator, [*covers, rounding.node] if rounding else covers)
