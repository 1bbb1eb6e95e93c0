"""What an ONNX model's graph says about how to verify it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import onnx
from onnx import TensorProto

from graphkiln.pipeline.frontends.onnx_file import with_subgraphs
from graphkiln.pipeline.verify.compare import TOLERANCES, coarsest

# Their results hold the values of their first input, or for Concat of any.
_REARRANGING = {
    *("Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}

_QUANTISING = re.compile("(Dynamic)?Quantize|QLinear|QGemm|QAttention")
_NARROW: dict[int, str] = {TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}


def arithmetic_of(model: onnx.ModelProto) -> dict[str, str]:
    """Return, for each output, the coarsest arithmetic upstream of it.

    A node with subgraphs, or a call of a function, counts as a whole.
    """
    graph = model.graph
    functions: dict[tuple[str, str], list[onnx.NodeProto]] = defaultdict(list)
    for function in model.functions:
        functions[function.domain, function.name] += function.node
    pending = list(_declared_arithmetic(graph))
    followers: dict[str, list[str]] = defaultdict(list)
    for node in graph.node:
        if node.op_type in ("Shape", "Size"):  # Rounding does not reach their results.
            continue
        results = [name for name in node.output if name]
        kind = coarsest(k for inner in _within(node, functions) for k in _own_arithmetic(inner))
        pending += [(name, kind) for name in results]
        for inner in with_subgraphs([node]):
            returned = [value.name for item in inner.attribute for value in item.g.output]
            for name in {*inner.input, *returned}:
                followers[name] += results
    kinds: dict[str, str] = defaultdict(lambda: "fp32")
    for name, kind in pending:
        if TOLERANCES[kind] > TOLERANCES[kinds[name]]:
            kinds[name] = kind
            pending += [(follower, kind) for follower in followers[name]]
    return {port.name: kinds[port.name] for port in graph.output}


def _within(
    node: onnx.NodeProto, functions: Mapping[tuple[str, str], list[onnx.NodeProto]]
) -> list[onnx.NodeProto]:
    """Return a node, with those of its subgraphs and of the functions that they call."""
    nodes, called = list(with_subgraphs([node])), set()
    for inner in nodes:
        if (key := (inner.domain, inner.op_type)) in functions and key not in called:
            called.add(key)
            nodes += with_subgraphs(functions[key])
    return nodes


def _declared_arithmetic(graph: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    types = [(tensor.name, tensor.data_type) for tensor in graph.initializer]
    types += [(v.name, v.type.tensor_type.elem_type) for v in [*graph.input, *graph.output]]
    return ((name, _NARROW[element]) for name, element in types if element in _NARROW)


def _own_arithmetic(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the kinds that a node brings in, whatever its inputs are."""
    if _QUANTISING.match(node.op_type):
        yield "quantised"
    for item in node.attribute:
        # At this level ONNX Runtime quantises the activations of a MatMulNBits.
        if item.name == "accuracy_level" and item.i == 4:
            yield "quantised"
        element = item.i if item.name in ("to", "dtype", "output_dtype") else item.t.data_type
        yield _NARROW.get(element, "fp32")
        if item.HasField("g"):
            yield from (kind for _, kind in _declared_arithmetic(item.g))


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
