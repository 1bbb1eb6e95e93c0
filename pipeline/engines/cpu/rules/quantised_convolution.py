"""Runs the convolutions of a statically quantised model on its bytes."""

from dataclasses import astuple

from graphkiln.pipeline.engines.cpu.patterns.epilogues import match_tail
from graphkiln.pipeline.engines.cpu.patterns.quantised import (
    BYTES,
    match_requantisation,
    refuse_integer_product,
)
from graphkiln.pipeline.engines.rule import Fuse, Refuse, fusion, producer
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import Node


@fusion(root="Conv", order=6)
def quantized_convolution(conv: Node) -> Fuse | Refuse | None:
    """Convolve a dequantised image with dequantised filters as integers."""
    images, filters = (producer(value, "DequantizeLinear") for value in conv.inputs[:2])
    if not (images and filters and all(value.is_weight for value in filters.reads)):
        return None
    weights, scales, bias = filters.input(0), filters.input(1), conv.optional_input(2)
    if refusal := refuse_integer_product(images, dims.product(weights.shape[1:])):
        return refusal
    by_filter = scales.rank == 1 and filters.attributes.get("axis", 1) % weights.rank == 0
    if weights.dtype not in BYTES or not (by_filter or scales.shape in ((), (1,))):
        return Refuse("its weights are not 8 bits with at most one scale for each filter")
    if {scales.dtype, conv.output.dtype} != {FLOAT32}:
        return None
    tail = match_tail(conv.output, 1 - conv.output.rank, bias=bias is None)
    covers = [images, filters, conv, *tail.covers]
    attributes = conv.attributes | {"epilogue": tail.epilogue.numbers()}
    if rounding := match_requantisation(tail):
        covers.append(rounding.node)
        codes = list(astuple(rounding.codes))
        attributes |= {"epilogue": [], "factor": rounding.factor, "codes": codes}
    operands = [node.optional_input(n) for node in (images, filters) for n in range(3)]
    return Fuse("QuantizedConv", covers, [*operands, bias or tail.bias, tail.residual], attributes)
