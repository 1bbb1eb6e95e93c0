"""Rules for work on bytes between the products and convolutions."""

from dataclasses import replace

import numpy as np

from graphkiln.pipeline.engines.cpu.fused.plain import ByteTable
from graphkiln.pipeline.engines.cpu.patterns.byte_functions import FROM_BYTES, match_byte_function
from graphkiln.pipeline.engines.cpu.patterns.quantized import one_zero_point, scaled_axis
from graphkiln.pipeline.engines.rule import (
    Fuse,
    Rewrite,
    data_readers,
    fusion,
    has_one_reader,
    is_op,
    producer,
)
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT8, UINT8, DType
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.pipeline.graph.weights import Weight

_OPSET = 21  # The first in which QuantizeLinear can be told its type.
_PICKING = (
    *("MaxPool", "GlobalMaxPool", "Resize", "Upsample", "Concat", "Split", "Slice", "Gather"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace", "SpaceToDepth"),
)


@fusion("com.microsoft.QLinearAdd", "com.microsoft.QLinearConcat")
def qlinear_as_conversions(node: Node) -> Rewrite | None:
    """Write an operator on a QLinearConv's result as standard nodes, which other rules know."""
    op, given = node.op.removeprefix("QLinear"), node.inputs
    operands, last = (given[:6], given[6:]) if op == "Add" else (given[2:], given[:2])
    if not any(producer(codes, "QLinearConv") for codes in operands):
        return None
    nodes = [
        _standard("DequantizeLinear", operands[n : n + 3], _like(codes, FLOAT32))
        for n in range(0, len(operands), 3)
        if (codes := operands[n])
    ]
    real, parts = _like(node.output, FLOAT32), [widen.output for widen in nodes]
    nodes.append(_standard(op, [*parts], real, **node.attributes))
    assert node.output.dtype
    to = node.output.dtype.code
    nodes.append(_standard("QuantizeLinear", [real, *last], node.output, output_dtype=to))
    return Rewrite(nodes, [node])


@fusion("QuantizeLinear")
def unsigned_bytes(quantize: Node) -> Rewrite | None:
    """Make signed bytes that are only dequantized again unsigned, as the kernels read them."""
    signed, readers = quantize.output, data_readers(quantize.output)
    if signed.dtype is not INT8 or signed.is_output or not readers:
        return None
    if not all(is_op(node, "DequantizeLinear") and node.input(0) is signed for node in readers):
        return None
    codes, nodes = _like(signed, UINT8), []
    for old in (quantize, *readers):
        if (zero_point := one_zero_point(old)) is None:
            return None
        shifted = Weight.of(
            np.full(dims.static(old.input(1).shape) or (), zero_point + 128, np.uint8)
        )
        parameters = [old.input(1), Value.holding(f"{codes.name}~zero_point", shifted)]
        source, result = (old.input(0), codes) if old is quantize else (codes, old.output)
        axis = {"axis": old.attributes.get("axis", 1)}
        nodes.append(replace(old, inputs=[source, *parameters], outputs=[result], attributes=axis))
    return Rewrite(nodes, [quantize, *readers])


@fusion("QuantizeLinear")
def picked_bytes(quantize: Node) -> Rewrite | None:
    """Quantize before a node that only picks elements, so that it picks bytes.

    Rounding keeps the order of numbers, so this holds for a maximum too.
    """
    if _conversion(quantize) is None:
        return None
    picker = quantize.input(0).producer
    if picker is None or not _picks(picker):
        return _requantize_before_growing(quantize)
    parts = picker.reads if picker.op == "Concat" else [picker.input(0)]
    origins = [_origin(part) for part in parts]
    is_undone = all(node and _conversion(node) == _conversion(quantize) for node in origins)
    pays = any(origins) and (picker.op == "Concat" or _grows(picker))
    if not (is_undone or (pays and has_one_reader(quantize.input(0)))):
        return None
    nodes: list[Node] = []
    codes = {part: _quantized(part, quantize, nodes) for part in dict.fromkeys(parts)}
    nodes.append(_on_bytes(picker, codes, quantize.input(0), quantize.output))
    return Rewrite(nodes, [picker, quantize])


@fusion(*FROM_BYTES)
def byte_table(first: Node) -> Fuse | None:
    """Replace a quantized activation function, however it is spelled, by a table."""
    function = match_byte_function(first.input(0))
    if not (function and function.is_costly and function.result.dtype):
        return None
    return Fuse(ByteTable(function.source, function.table(), function.result.dtype), function.nodes)


def _requantize_before_growing(quantize: Node) -> Rewrite | None:
    widen = producer(quantize.input(0), "DequantizeLinear")
    picker = widen.input(0).producer if widen and _conversion(widen) else None
    if not (widen and picker and _picks(picker) and _grows(picker)):
        return None
    if not (has_one_reader(widen.input(0)) and has_one_reader(widen.output)):
        return None
    small = picker.input(0)
    real = _like(small, FLOAT32)
    nodes = [replace(widen, inputs=[small, *widen.inputs[1:]], outputs=[real])]
    codes = {small: _quantized(real, quantize, nodes)}
    nodes.append(_on_bytes(picker, codes, picker.output, quantize.output))
    return Rewrite(nodes, [picker, widen, quantize])


def _picks(node: Node) -> bool:
    """Tell whether each element of a node's results is one of its input's, or of a Concat's."""
    if not is_op(node, *_PICKING) or node.binds:
        return False
    if node.op == "MaxPool":  # A window that is all padding has no element.
        window, pads = node.attributes["kernel_shape"], node.attributes.get("pads", ())
        is_dense = set(node.attributes.get("dilations", ())) <= {1}
        touches = all(pad < taps for pad, taps in zip(pads, [*window, *window], strict=False))
        return len(node.results) == 1 and is_dense and touches
    is_nearest = node.attributes.get("mode", "nearest") not in ("linear", "bilinear", "cubic")
    extrapolates = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return is_nearest and not extrapolates


def _grows(picker: Node) -> bool:
    is_larger = dims.typical_size(picker.output.shape) > dims.typical_size(picker.input(0).shape)
    return picker.op in ("Resize", "Upsample") and is_larger


def _conversion(node: Node) -> tuple[float, int, DType | None] | None:
    """Return a conversion's one constant scale, its zero point and its type of bytes."""
    scale, zero_point = node.input(1).constant, one_zero_point(node)
    if scale is None or zero_point is None or scaled_axis(node) is not None:
        return None
    codes = node.output if node.op == "QuantizeLinear" else node.input(0)
    return scale.array().item(), zero_point, codes.dtype


def _origin(value: Value) -> Node | None:
    """Return the DequantizeLinear whose elements a value has."""
    while (node := value.producer) and _picks(node) and node.op != "Concat":
        value = node.input(0)
    return producer(value, "DequantizeLinear")


def _quantized(real: Value, quantize: Node, nodes: list[Node]) -> Value:
    """Return a value's codes, and add any node that it takes to make them."""
    widen = producer(real, "DequantizeLinear")
    if widen and _conversion(widen) == _conversion(quantize):
        return widen.input(0)
    codes = _like(real, quantize.output.dtype)
    nodes.append(replace(quantize, inputs=[real, *quantize.inputs[1:]], outputs=[codes]))
    return codes


def _on_bytes(picker: Node, codes: dict[Value, Value], old: Value, new: Value) -> Node:
    """Copy a node so that it reads these codes, and makes `new` in place of `old`."""
    inputs = [value and codes.get(value, value) for value in picker.inputs]
    outputs = [v and (new if v is old else _like(v, new.dtype)) for v in picker.outputs]
    return replace(picker, inputs=inputs, outputs=outputs)


def _standard(op: str, inputs: list[Value | None], result: Value, **attributes: object) -> Node:
    return Node(op, inputs, [result], attributes, version=_OPSET)


def _like(value: Value, dtype: DType | None) -> Value:
    return Value(f"{value.name}~{dtype}", dtype, value.shape)
