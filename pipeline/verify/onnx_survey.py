"""What an ONNX model's graph says about how to verify it."""

import re
from collections import defaultdict

import onnx
from onnx import TensorProto

from graphkiln.pipeline.frontends.onnx_file import all_nodes, with_subgraphs

# Their results hold the values of their first input, or for Concat of any.
_REARRANGING = {
    *("Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}


def arithmetic_of(model: onnx.ModelProto) -> str:
    """Return the coarsest arithmetic that the model uses."""
    graph = model.graph
    nodes = list(all_nodes(model))
    if any(re.search("^(Dynamic)?Quantize|^QLinear|^QGemm|^QAttention", n.op_type) for n in nodes):
        return "quantised"
    # At this level ONNX Runtime quantises the activations of a MatMulNBits.
    if any(a.name == "accuracy_level" and a.i == 4 for node in nodes for a in node.attribute):
        return "quantised"
    types = {tensor.data_type for tensor in graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]}
    types |= {
        a.i for node in nodes if node.op_type == "Cast" for a in node.attribute if a.name == "to"
    }
    if TensorProto.BFLOAT16 in types:
        return "bf16"
    return "fp16" if TensorProto.FLOAT16 in types else "fp32"


def index_limits(graph: onnx.GraphProto) -> dict[str, int]:
    """Return, for each input that indexes constant tables, the length of the shortest."""
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in with_subgraphs(graph.node):
        if node.op_type == "Constant" and node.attribute:
            shapes[node.output[0]] = list(node.attribute[0].t.dims)
        elif node.op_type in ("DequantizeLinear", "Cast", "Identity") and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        for name in node.input:
            readers[name].append(node)
    limits: dict[str, int] = {}
    for port in graph.input:
        carriers, seen = [port.name], {port.name}
        for name in carriers:
            for node in readers[name]:
                if length := _table_length(node, name, shapes):
                    limits[port.name] = min(length, limits.get(port.name, length))
                elif node.op_type in _REARRANGING and (
                    node.input[0] == name or node.op_type == "Concat"
                ):
                    carriers += [result for result in node.output if result not in seen]
                    seen.update(node.output)
    return limits


def _table_length(node: onnx.NodeProto, indices: str, shapes: dict[str, list[int]]) -> int:
    """Return the length of the constant table in which `node` looks `indices` up, or 0."""
    position = list(node.input).index(indices)
    if node.op_type in ("Gather", "GatherElements", "GatherBlockQuantized") and position == 1:
        table = shapes.get(node.input[0], [])
        axis = next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)
        return table[axis] if -len(table) <= axis < len(table) else 0
    if node.op_type in ("EmbedLayerNormalization", "QEmbedLayerNormalization") and position < 2:
        return next(iter(shapes.get(node.input[2 + 2 * position], [])), 0)
    return 0
