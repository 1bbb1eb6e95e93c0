"""Keeps ONNX Runtime's integer sums exact.

On x86 without VNNI, it multiplies uint8 by int8 with an instruction that saturates, which can move
a result by a quarter. Its products of two uint8 operands are exact, and adding 128 to both the
weights and their zero point changes nothing else.
"""

from collections.abc import Iterator, Mapping

from onnx import GraphProto, NodeProto, TensorProto, helper

# The input that is the activations' zero point, or None if the operator makes them uint8 itself.
# Then pairs of inputs: weights, and their zero point.
_PRODUCTS: dict[str, tuple[int | None, list[tuple[int, int]]]] = {
    "ConvInteger": (2, [(1, 3)]),
    "MatMulInteger": (2, [(1, 3)]),
    "QLinearConv": (2, [(3, 5)]),
    "QLinearMatMul": (2, [(3, 5)]),
    "QGemm": (2, [(3, 5)]),
    "MatMulIntegerToFloat": (4, [(1, 5)]),
    "QAttention": (6, [(1, 7)]),
    "DynamicQuantizeMatMul": (None, [(1, 3)]),
    "DynamicQuantizeLSTM": (None, [(1, 9), (2, 11)]),
}


def make_weights_unsigned(graph: GraphProto, outer_types: Mapping[str, int] | None = None) -> None:
    """Give each product of uint8 activations and int8 weights the same weights as uint8."""
    types = {
        **(outer_types or {}),
        **{tensor.name: tensor.data_type for tensor in graph.initializer},
    }
    types |= {value.name: value.type.tensor_type.elem_type for value in graph.input}
    quantizers = (node for node in graph.node if node.op_type == "DynamicQuantizeLinear")
    types |= {node.output[2]: TensorProto.UINT8 for node in quantizers}
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                make_weights_unsigned(attribute.g, types)
        for conversion in reversed(list(_convert_weights(node, types))):
            graph.node.insert(position, conversion)


def _convert_weights(node: NodeProto, types: Mapping[str, int]) -> Iterator[NodeProto]:
    """Point a node at unsigned inputs, and yield the nodes that make them."""
    zero_point, pairs = _PRODUCTS.get(node.op_type, (None, []))
    inputs = dict(enumerate(node.input))
    if zero_point is not None:
        like_activations = inputs.get(zero_point) or inputs.get(0, "")
        if types.get(like_activations) != TensorProto.UINT8:
            return
    for pair in pairs:
        if types.get(inputs.get(pair[0], "")) == TensorProto.INT8:
            node.input.extend([""] * (pair[1] + 1 - len(node.input)))
            for position in pair:
                name = f"{next(filter(None, node.output))}~unsigned{position}"
                yield from _plus_128(node.input[position], name)
                node.input[position] = name


def _plus_128(signed: str, unsigned: str) -> Iterator[NodeProto]:
    """An input that is left out stands for 0."""
    shift, wide, total = (f"{unsigned}~{part}" for part in ("shift", "wide", "total"))
    value = helper.make_tensor("", TensorProto.INT32, [], [128])
    yield helper.make_node("Constant", [], [shift], value=value)
    if signed:
        yield helper.make_node("Cast", [signed], [wide], to=TensorProto.INT32)
        yield helper.make_node("Add", [wide, shift], [total])
    yield helper.make_node("Cast", [total if signed else shift], [unsigned], to=TensorProto.UINT8)
