"""ONNX Runtime as the reference for ONNX models."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from graphkiln.pipeline.frontends.onnx_file import (
    INLINE_BYTES,
    all_nodes,
    external_tensors,
    read_model,
    with_subgraphs,
)
from graphkiln.pipeline.frontends.onnx_signature import signature_of
from graphkiln.pipeline.options.model import Options
from graphkiln.pipeline.options.outputs import chosen_outputs
from graphkiln.pipeline.sources import Source
from graphkiln.pipeline.verify.data import Arrays
from graphkiln.pipeline.verify.reference import Noise, ReferenceFailure
from graphkiln.store import Store

# Ops whose result holds the values of their first input, or for Concat of any.
_REARRANGING = frozenset(
    [
        "Cast",
        "Concat",
        "Expand",
        "Flatten",
        "Gather",
        "Identity",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Tile",
        "Transpose",
        "Unsqueeze",
    ]
)


class OnnxReference:
    def __init__(self, source: Source, options: Options, store: Store) -> None:
        self._store = store
        self._libraries = options.custom_op_libraries
        self._model = read_model(source, store)
        graph = self._model.graph
        if options.outputs:
            _cut(graph, chosen_outputs(signature_of(self._model), options))
        if options.override_shapes:
            _forget_shapes(graph)
        self._inline_what_shapes_may_depend_on()
        self.arithmetic = _arithmetic(self._model)
        self.index_limits = _index_limits(graph)
        self._session = self._open()

    def run(self, feeds: Arrays) -> Arrays:
        return _run(self._session, feeds)

    def run_differently(self, feeds: Arrays, weights: Noise | None) -> Arrays:
        return _run(self._open(optimise=weights is None, noise=weights), feeds)

    def _bytes_of(self, tensor: TensorProto) -> memoryview:
        key, offset, length = (entry.value for entry in tensor.external_data)
        return self._store.map(key)[int(offset) : int(offset) + int(length)]

    def _inline_what_shapes_may_depend_on(self) -> None:
        """ONNX Runtime takes only the main graph's initializers from memory, and not as shapes."""
        weights = {
            (tensor.name, str(tensor.external_data))
            for tensor in self._model.graph.initializer
            if tensor.data_location == TensorProto.EXTERNAL
            and int(tensor.external_data[2].value) > INLINE_BYTES
            and not (tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1)
        }
        for tensor in external_tensors(self._model):
            if (tensor.name, str(tensor.external_data)) not in weights:
                tensor.raw_data = bytes(self._bytes_of(tensor))
                tensor.data_location = TensorProto.DEFAULT
                del tensor.external_data[:]

    def _open(self, optimise: bool = False, noise: Noise | None = None) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 4
        if not optimise:
            settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        files: dict[str, Any] = {}  # One for each weight, so that each can be shaken alone.
        for tensor in model.graph.initializer:
            if tensor.data_location == TensorProto.EXTERNAL:
                weight = np.frombuffer(self._bytes_of(tensor), np.uint8)
                if noise and tensor.data_type == TensorProto.FLOAT:
                    weight = noise(weight.view(np.float32)).view(np.uint8)
                tensor.external_data[0].value, tensor.external_data[1].value = str(len(files)), "0"
                files[str(len(files))] = weight
            elif noise and tensor.data_type == TensorProto.FLOAT and len(tensor.dims) > 1:
                shaken = noise(onnx.numpy_helper.to_array(tensor))
                tensor.CopyFrom(onnx.numpy_helper.from_array(shaken, tensor.name))
        try:
            for library in self._libraries:
                settings.register_custom_ops_library(library)
            if files:
                settings.add_external_initializers_from_files_in_memory(
                    list(files), list(files.values()), [len(file) for file in files.values()]
                )
            return onnxruntime.InferenceSession(
                model.SerializeToString(), settings, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # Its errors share no base class.
            raise ReferenceFailure(f"ONNX Runtime cannot load it: {_reason(error)}") from None


def _run(session: Any, feeds: Arrays) -> Arrays:
    names = [output.name for output in session.get_outputs()]
    known = {port.name for port in session.get_inputs() + session.get_overridable_initializers()}
    try:
        values = session.run(None, {name: feeds[name] for name in feeds if name in known})
    except Exception as error:
        raise ReferenceFailure(f"ONNX Runtime cannot run it: {_reason(error)}") from None
    return dict(zip(names, values, strict=True))


def _reason(error: Exception) -> str:
    """Drop the status codes and the C++ source locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"/\S+\.(?:cc|h):\d+ .*?\)(?: const)? ", "", text)[:300].rstrip(". ")


def _cut(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    """Keep only what these tensors need."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needed, pending, kept = set(outputs), list(outputs), set()
    for name in pending:
        if name and name in producers and producers[name] not in kept:
            kept.add(producers[name])
            for node in with_subgraphs([graph.node[producers[name]]]):
                returned = [value.name for item in node.attribute for value in item.g.output]
                pending += {*node.input, *returned} - needed
                needed.update(node.input, returned)
    nodes = [node for index, node in enumerate(graph.node) if index in kept]
    inputs = [value for value in graph.input if value.name in needed]
    for field in ("node", "input", "output"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    typed = {value.name: value for value in inputs}
    graph.output.extend(typed.get(name, onnx.ValueInfoProto(name=name)) for name in outputs)


def _forget_shapes(graph: onnx.GraphProto) -> None:
    graph.ClearField("value_info")
    for value in [*graph.input, *graph.output]:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def _arithmetic(model: onnx.ModelProto) -> str:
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


def _index_limits(graph: onnx.GraphProto) -> dict[str, int]:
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
        carriers = [port.name]
        for name in carriers:
            for node in readers.pop(name, []) if name != port.name else readers[name]:
                if length := _table_length(node, name, shapes):
                    limits[port.name] = min(length, limits.get(port.name, length))
                elif node.op_type in _REARRANGING and (
                    node.input[0] == name or node.op_type == "Concat"
                ):
                    carriers += node.output
    return limits


def _table_length(node: onnx.NodeProto, indices: str, shapes: dict[str, list[int]]) -> int:
    """Return the length of the constant table in which `node` looks `indices` up, or 0."""
    position = list(node.input).index(indices)
    if node.op_type in ("Gather", "GatherElements", "GatherBlockQuantized") and position == 1:
        table = shapes.get(node.input[0], [])
        axis = next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)
        return table[axis] if -len(table) <= axis < len(table) else 0
    if node.op_type == "EmbedLayerNormalization" and position < 2:
        return next(iter(shapes.get(node.input[2 + 2 * position], [])), 0)
    return 0
