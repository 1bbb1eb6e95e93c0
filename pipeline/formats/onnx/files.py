"""Reading an ONNX file without its weights, which stay in the store where they lie."""

import math
from collections.abc import Iterable, Iterator

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.graph.onnx.names import numpy_dtype
from graphkiln.runtime import wire
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Key, Store

INLINE_BYTES = 1024
"""An initializer of the main graph with more raw data than this is left in the file."""

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_PACKED_BITS: dict[int, int] = {
    **dict.fromkeys([TensorProto.INT2, TensorProto.UINT2], 2),
    **dict.fromkeys([TensorProto.INT4, TensorProto.UINT4, TensorProto.FLOAT4E2M1], 4),
    **dict.fromkeys([TensorProto.FLOAT6E2M3, TensorProto.FLOAT6E3M2], 6),
}
_AGAIN = "Download or export the model again."

Spans = dict[int, tuple[int, int]]
"""The offset and length of the raw data left in the file, by the initializer's position."""


def read_model(source: Source, store: Store) -> onnx.ModelProto:
    """Return the model with its weights as external tensors whose location is a store key."""
    model, spans = _parse(store.map(source.model), "The model")
    sizes = {file: len(store.map(key)) for file, key in source.files.items()}
    for tensor in external_tensors(model) if source.files else ():
        file, offset, length = _external_span(tensor)
        if offset + length > sizes[file]:
            raise ModelError(
                f"The external data {file} is truncated: it has {sizes[file]:,} bytes, but "
                f"{tensor.name!r} ends at byte {offset + length:,}.",
                _AGAIN,
            )
        _point(tensor, source.files[file], offset, length)
    for position, (offset, length) in spans.items():
        _point(model.graph.initializer[position], source.model, offset, length)
    return model


def external_files(data: memoryview, name: str) -> list[str]:
    """Check that `data` is an ONNX model, and return the files that it refers to."""
    model, _ = _parse(data, name)
    # Protobuf gives bytes for text that is not UTF-8.
    if garbled := next((text for text in _names(model) if isinstance(text, bytes)), None):
        raise ModelError(f"{name} is damaged: the name {garbled!r} in it is not UTF-8.", _AGAIN)
    return sorted({_external_span(tensor)[0] for tensor in external_tensors(model)})


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return with_subgraphs([*model.graph.node, *(n for f in model.functions for n in f.node)])


def with_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    pending = list(nodes)
    for node in pending:
        pending += [inner for attribute in node.attribute for inner in attribute.g.node]
        yield node


def external_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Yield each tensor whose data lies in another file, in subgraphs and functions too."""
    graphs = [model.graph]
    tensors: list[TensorProto] = []
    sparse: list[onnx.SparseTensorProto] = []

    def visit(attributes: Iterable[onnx.AttributeProto]) -> None:
        for attribute in attributes:
            tensors.extend([attribute.t] if attribute.HasField("t") else attribute.tensors)
            graphs.extend([attribute.g] if attribute.HasField("g") else attribute.graphs)
            if attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)

    for function in model.functions:
        visit(function.attribute_proto)
        visit(attribute for node in function.node for attribute in node.attribute)
    for graph in graphs:  # Grows as subgraphs are found.
        tensors += graph.initializer
        sparse += graph.sparse_initializer
        visit(attribute for node in graph.node for attribute in node.attribute)
    tensors += [part for tensor in sparse for part in (tensor.values, tensor.indices)]
    return (tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL)


def _names(model: onnx.ModelProto) -> Iterator[str | bytes]:
    graphs, declared = [model.graph], list[onnx.ValueInfoProto]()
    yield from (opset.domain for opset in model.opset_import)
    for function in model.functions:
        yield from (opset.domain for opset in function.opset_import)
        yield from (function.name, *function.input, *function.output)
        yield from (attribute.name for attribute in function.attribute_proto)
    for node in all_nodes(model):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        for attribute in node.attribute:
            yield attribute.name
            graphs += [attribute.g] if attribute.HasField("g") else []
    for graph in graphs:
        yield from (tensor.name for tensor in graph.initializer)
        yield from (sparse.values.name for sparse in graph.sparse_initializer)
        declared += [*graph.input, *graph.output]
    for value in declared:
        yield from (value.name, *(size.dim_param for size in value.type.tensor_type.shape.dim))


def _parse(data: memoryview, name: str) -> tuple[onnx.ModelProto, Spans]:
    if not data:
        raise ModelError(f"{name} is empty.", _AGAIN)
    kinds = {"pt2": "a program of torch.export", "keras": "a Keras model", "h5": "a Keras model"}
    not_onnx = ModelError(
        f"{name} is not {kinds.get(name.rpartition('.')[2], 'an ONNX model')}.",
        "Give an .onnx, .pt2, .keras or .h5 file, a frozen GraphDef, hf://OWNER/NAME, or the "
        "folder of a TensorFlow SavedModel or of a transformers model.",
    )
    try:
        stripped, spans = _strip_weights(data)
        model = onnx.ModelProto.FromString(stripped)
    except (wire.MalformedError, DecodeError) as error:
        if data[0] != onnx.ModelProto.IR_VERSION_FIELD_NUMBER << 3:
            raise not_onnx from None
        fault = "truncated" if isinstance(error, wire.TruncatedError) else "damaged"
        raise ModelError(
            f"{name} is {fault}: its {len(data):,} bytes are not a whole ONNX model.", _AGAIN
        ) from None
    if not model.HasField("graph") or model.ir_version <= 0:
        raise not_onnx
    # The opsets follow the graph, so a file cut between the two still parses.
    if model.ir_version >= 3 and not model.opset_import:
        raise ModelError(f"{name} names no opset: it is truncated or invalid.", _AGAIN)
    if not model.graph.output:
        raise ModelError(f"{name} has no outputs.", "Export the model with at least one output.")
    return model, spans


def _strip_weights(data: memoryview) -> tuple[bytes, Spans]:
    """Return the model's bytes without the raw data of its large initializers."""
    spans: Spans = {}
    position = 0

    def strip_initializer(tensor: wire.Field) -> bytes:
        parts = list(wire.fields(data, tensor.payload, tensor.end))
        raw = [part for part in parts if part.number == _RAW_DATA and part.delimited]
        if len(raw) == 1 and raw[0].end - raw[0].payload > INLINE_BYTES:
            spans[position] = (raw[0].payload, raw[0].end - raw[0].payload)
            parts.remove(raw[0])
        return wire.delimited(_INITIALIZER, b"".join(data[p.start : p.end] for p in parts))

    def strip_graph(graph: wire.Field) -> bytes:
        nonlocal position
        parts: list[bytes | memoryview] = []
        kept_from = graph.payload
        for field in wire.fields(data, graph.payload, graph.end, only=_INITIALIZER):
            if field.delimited:
                parts += [data[kept_from : field.start], strip_initializer(field)]
                kept_from = field.end
                position += 1
        return wire.delimited(_GRAPH, b"".join([*parts, data[kept_from : graph.end]]))

    stripped = b"".join(
        strip_graph(f) if f.number == _GRAPH and f.delimited else data[f.start : f.end]
        for f in wire.fields(data, 0, len(data))
    )
    return stripped, spans


def _external_span(tensor: TensorProto) -> tuple[str, int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location")
    numbers = [entries.get("offset") or "0", entries.get("length") or "0"]
    if not location or not all(isinstance(n, str) and n.isdecimal() for n in numbers):
        raise ModelError(f"The external data of {tensor.name!r} has no valid place.", _AGAIN)
    offset, length = map(int, numbers)
    return str(location), offset, length or _byte_size(tensor)


def _point(tensor: TensorProto, key: Key, offset: int, length: int) -> None:
    if length != _byte_size(tensor):
        raise ModelError(
            f"The weight {tensor.name!r} has {length:,} bytes, but its shape {list(tensor.dims)} "
            f"needs {_byte_size(tensor):,}.",
            _AGAIN,
        )
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for name, value in (("location", key), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=name, value=str(value))


def _byte_size(tensor: TensorProto) -> int:
    bits = _PACKED_BITS.get(tensor.data_type) or numpy_dtype(tensor.data_type).itemsize * 8
    return -(-math.prod(tensor.dims) * bits // 8)
