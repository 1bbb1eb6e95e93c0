"""What an ONNX model's graph says about how to verify it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from graphkiln.pipeline.formats.onnx.files import with_subgraphs
from graphkiln.pipeline.formats.onnx.reference.landmarks import Landmarks
from graphkiln.pipeline.formats.reference import Survey, coarsest

# Their results hold the values of their first input, or for Concat of any.
REARRANGING = {
    *("Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}

_QUANTIZING = re.compile("(Dynamic)?Quantize|QLinear|QGemm|QAttention")
_INTEGERS = {code for name, code in TensorProto.DataType.items() if "INT" in name}
# No integer operand of theirs sets a size, and they check indices.
_ON_ANY_INTEGERS = re.compile(
    "Abs|Add|Arg...|Bitwise.*|Clip|Concat|Equal|Gather.*|(Greater|Less)(OrEqual)?|MatMul|Max|Min|Mul"
    "|Neg|Sign|Sub|Where|.*(Classifier|Regressor|Encoder|Integer)|TreeEnsemble|Scaler|Normalizer"
    "|Imputer|CategoryMapper|ArrayFeatureExtractor|DequantizeLinear|QLinear.*|QGemm|MaxPool"
)
_TO_FLOATS_OR_FLAGS = re.compile("Arg|Equal|Greater|Less|DequantizeLinear")
_SIZED_BY_FLOATS = {"Loop", "OneHot", "Range", "Resize", "Upsample"}
_NARROW: dict[int, str] = {TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}


def survey_of(model: onnx.ModelProto, read: Callable[[TensorProto], NDArray[Any]]) -> Survey:
    origins = _origins(model.graph)
    return replace(
        Landmarks(model.graph, read).found,
        arithmetic=arithmetic_of(model),
        index_limits=index_limits(model.graph),
        steering=_steering_inputs(model),
        codes={name for name, (op, slot) in origins.items() if _QUANTIZING.match(op) and not slot},
        scores={name for name, (op, slot) in origins.items() if "Attention" in op and slot == 3},
    )


def reads_of(node: onnx.NodeProto) -> list[str]:
    """Return the names that a node reads, in its subgraphs too."""
    names: list[str] = []
    for inner in with_subgraphs([node]):
        names += [*inner.input, *(v.name for item in inner.attribute for v in item.g.output)]
    return list(dict.fromkeys(filter(None, names)))


def _origins(graph: onnx.GraphProto) -> dict[str, tuple[str, int]]:
    """Return, for each output, the operator that computed its values and as which result."""
    origins: dict[str, tuple[str, int]] = {}
    for node in graph.node:
        moves = node.op_type in REARRANGING or node.op_type == "MaxPool"
        for slot, name in enumerate(node.output):
            own = node.op_type, slot
            origins[name] = origins.get(node.input[0], own) if moves else own
    return {port.name: origins[port.name] for port in graph.output if port.name in origins}


def _steering_inputs(model: onnx.ModelProto) -> set[str]:
    """Return the inputs whose values may reach a size, a count or a loop's condition."""
    functions = _functions_of(model)
    ports = model.graph.input
    sources = {port.name: frozenset([port.name]) for port in ports}
    unbounded = {port.name for port in ports if port.type.tensor_type.elem_type in _INTEGERS}
    steering: set[str] = set()
    for node in model.graph.node:
        reads = [name for name in reads_of(node) if name in sources]
        if not reads or node.op_type in ("Shape", "Size"):
            continue
        ops = {inner.op_type for inner in _within(node, functions)}
        for name in reads:
            is_operand = node.input[:1] == [name] and name not in node.input[1:]
            if name in unbounded:
                is_safe = _ON_ANY_INTEGERS.fullmatch(node.op_type) or (
                    is_operand and node.op_type in {*REARRANGING, "Div", "Mod", "Pad"}
                )
            elif len(ops) > 1:
                is_safe = ops.isdisjoint({"Cast", *_SIZED_BY_FLOATS})
            else:
                is_safe = node.op_type not in _SIZED_BY_FLOATS or (
                    is_operand and node.op_type not in ("Loop", "Range")
                )
            steering.update(() if is_safe else sources[name])
        sources |= dict.fromkeys(node.output, frozenset().union(*map(sources.__getitem__, reads)))
        cast_to = [item.i for item in node.attribute if item.name == "to"]
        if cast_to[0] in _INTEGERS if cast_to else not unbounded.isdisjoint(_carried(node)):
            unbounded.update(node.output)
    return steering


def _carried(node: onnx.NodeProto) -> Sequence[str]:
    """Return the inputs whose type a node's results may have."""
    if node.domain == "ai.onnx.ml" and node.op_type != "ArrayFeatureExtractor":
        return []
    if _TO_FLOATS_OR_FLAGS.match(node.op_type):
        return []
    return node.input[:1] if node.op_type.startswith("Gather") else node.input


def arithmetic_of(model: onnx.ModelProto) -> dict[str, str]:
    """Return, for each output, the coarsest arithmetic upstream of it.

    A node with subgraphs, or a call of a function, counts as a whole.
    """
    graph = model.graph
    functions = _functions_of(model)
    kinds: dict[str, str] = defaultdict(lambda: "fp32", _declared_arithmetic(graph))
    for node in graph.node:
        if node.op_type not in ("Shape", "Size"):  # Rounding does not reach their results.
            own = [kind for inner in _within(node, functions) for kind in _own_arithmetic(inner)]
            kind = coarsest([*own, *(kinds[name] for name in reads_of(node))])
            kinds |= {name: coarsest([kind, kinds[name]]) for name in node.output}
    return {port.name: kinds[port.name] for port in graph.output}


def _functions_of(model: onnx.ModelProto) -> dict[tuple[str, str], list[onnx.NodeProto]]:
    functions: dict[tuple[str, str], list[onnx.NodeProto]] = defaultdict(list)
    for function in model.functions:
        functions[function.domain, function.name] += function.node
    return functions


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
    if _QUANTIZING.match(node.op_type):
        yield "quantized"
    for item in node.attribute:
        # At this level ONNX Runtime quantizes the activations of a MatMulNBits.
        if item.name == "accuracy_level" and item.i == 4:
            yield "quantized"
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
                elif node.op_type in REARRANGING and (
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
