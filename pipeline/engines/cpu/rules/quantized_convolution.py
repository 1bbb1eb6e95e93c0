"""Rules that run a convolution on bytes, and grow it by the conversions after it."""

from dataclasses import replace

from graphkiln.pipeline.engines.cpu.fused.convolution import Geometry, Layer
from graphkiln.pipeline.engines.cpu.fused.quantized_convolution import QuantizedConv
from graphkiln.pipeline.engines.cpu.patterns.byte_functions import match_byte_function
from graphkiln.pipeline.engines.cpu.patterns.epilogues import Tail, match_tail
from graphkiln.pipeline.engines.cpu.patterns.quantized import (
    BYTES,
    channel_zero_point,
    match_rounding,
    refuse_integer_product,
    scaled_axis,
)
from graphkiln.pipeline.engines.rule import (
    Fuse,
    Refuse,
    fusion,
    only_reader,
    producer,
    scalar_constant,
)
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT8
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.pipeline.ops.epilogues import NO_EPILOGUE, Codes
from graphkiln.pipeline.ops.integer_convolution import Requantization, Rounding


@fusion("Conv", "ConvTranspose")
def quantized_convolution(conv: Node) -> Fuse | Refuse | None:
    """Convolve a dequantized image with dequantized filters as integers."""
    images, filters = (producer(value, "DequantizeLinear") for value in conv.inputs[:2])
    if not (images and filters and all(value.is_weight for value in filters.reads)):
        return None
    weights, scales, bias = filters.input(0), filters.input(1), conv.optional_input(2)
    transposed, count = conv.op == "ConvTranspose", conv.output.shape[1]
    if refusal := refuse_integer_product(images, dims.product(weights.shape) // count):
        return refusal
    by_filter = scaled_axis(filters) == int(transposed) and scales.shape == (count,)
    if weights.dtype not in BYTES or not (by_filter or scaled_axis(filters) is None):
        return Refuse("its weights are not 8 bits with at most one scale for each filter")
    if {scales.dtype, conv.output.dtype} != {FLOAT32}:
        return None
    # A transposed convolution's pixels are interleaved only after its kernel has run.
    axis = 1 - conv.output.rank
    tail = match_tail(conv.output, axis, bias=not bias, residual=not transposed)
    geometry = Geometry(**conv.attributes)
    bare = QuantizedConv(
        x=images.input(0),
        x_scale=images.input(1),
        x_zero_point=images.optional_input(2),
        layer=Layer(geometry, weights, bias or tail.bias, scales=scales, transposed=transposed),
        w_zero_point=filters.optional_input(2),
    )
    operator, covers = _with_tail(bare, tail, axis)
    return Fuse(operator, [images, filters, conv, *covers])


@fusion("QLinearConv")
def qlinear_convolution(conv: Node) -> Fuse | None:
    """Put a QLinearConv in the form that the rules below can grow."""
    x, x_scale, x_zero, weights, scales, w_zero, y_scale, y_zero = map(conv.input, range(8))
    zero_point = scalar_constant(y_zero)
    if zero_point is None or not scalar_constant(y_scale):
        return None
    last = Rounding(y_scale, Codes.of(y_zero.dtype is INT8, int(zero_point)))
    operator = QuantizedConv(
        x=x,
        x_scale=x_scale,
        x_zero_point=x_zero,
        layer=Layer(Geometry(**conv.attributes), weights, scales=scales),
        w_zero_point=w_zero,
        offsets=conv.optional_input(8),
        requantization=Requantization(last=last),
    )
    return Fuse(operator, [conv])


@fusion("MatMul")
def product_as_quantized_convolution(product: Node) -> Fuse | None:
    """Treat rows as pixels, where the rules below can take what follows the product's rounding."""
    rows, matrix = (producer(value, "DequantizeLinear") for value in product.inputs)
    found = match_rounding(Tail(product.output), -1)
    if not (rows and matrix and found and all(value.is_weight for value in matrix.reads)):
        return None
    weights, (quantize, last, _) = matrix.input(0), found
    if weights.dtype not in BYTES or weights.rank != 2 or scaled_axis(matrix) not in (None, 1):
        return None
    undo = only_reader(quantize.output, "DequantizeLinear")
    goes_on = match_byte_function(quantize.output) or (undo and only_reader(undo.output, "Add"))
    if not goes_on or matrix.input(1).rank > 1 or refuse_integer_product(rows, weights.shape[0]):
        return None
    operator = QuantizedConv(
        x=rows.input(0),
        x_scale=rows.input(1),
        x_zero_point=rows.optional_input(2),
        layer=Layer(Geometry(), weights, scales=matrix.input(1)),
        w_zero_point=matrix.optional_input(2),
        requantization=Requantization(last=last),
        is_product=True,
    )
    return Fuse(operator, [rows, matrix, product, quantize])


@fusion(QuantizedConv.op)
def add_into_quantized_convolution(conv: Node) -> Fuse | None:
    """Add bytes, or a constant for each channel, to a rounded result, and round that again."""
    own = QuantizedConv[Value].of(conv)
    early, undo = own.requantization.last, only_reader(conv.output, "DequantizeLinear")
    if not (early and undo) or own.layer.residual or own.layer.epilogue != NO_EPILOGUE:
        return None
    axis = -1 if own.is_product else 1 - conv.output.rank
    undone = undo.input(1).constant, channel_zero_point(undo, axis)
    if undone != (early.scales.constant, early.codes.zero_point):
        return None
    tail = match_tail(undo.output, axis, residual=not own.layer.transposed)
    grown, covers = _with_tail(own, tail, axis)
    q = replace(grown.requantization, early=early, early_bias=tail.bias)
    adds_bytes = q.residual_scales if tail.residual else tail.bias
    if not (adds_bytes and q.last) or grown.layer.epilogue != NO_EPILOGUE:
        return None
    return Fuse(replace(grown, requantization=q), [conv, undo, *covers])


@fusion(QuantizedConv.op)
def table_into_quantized_convolution(conv: Node) -> Fuse | None:
    """Look a function of the rounded result up in the kernel, however it is spelled."""
    own = QuantizedConv[Value].of(conv)
    function = match_byte_function(conv.output)
    if not function or function.leaves_readers:
        return None
    q = replace(own.requantization, table=function.table(), table_type=function.result.dtype)
    return Fuse(replace(own, requantization=q), [conv, *function.nodes])


def _with_tail(
    bare: QuantizedConv[Value], tail: Tail, channel_axis: int
) -> tuple[QuantizedConv[Value], list[Node]]:
    """Give a convolution a tail's residual and epilogue, with the conversions around them."""
    q, covers = replace(bare.requantization, last=None), list(tail.covers)
    residual, epilogue = tail.residual, tail.epilogue
    widen = producer(residual, "DequantizeLinear")
    if widen and (zero_point := channel_zero_point(widen, channel_axis)) is not None:
        residual, covers = widen.input(0), [widen, *covers]
        q = replace(q, residual_scales=widen.input(1), residual_zero_point=zero_point)
    if found := match_rounding(tail, channel_axis):
        quantize, last, epilogue = found
        q, covers = replace(q, last=last), [*covers, quantize]
    layer = replace(bare.layer, residual=residual, epilogue=epilogue)
    return replace(bare, layer=layer, requantization=q), covers
