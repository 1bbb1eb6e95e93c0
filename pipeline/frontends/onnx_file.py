"""Reading an ONNX file without its weights, which stay in the store where they lie."""

import math
from collections.abc import Iterable, Iterator
from pkgutil import resolve_name
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from graphkiln.pipeline.frontends import wire
from graphkiln.pipeline.graph.signature import Declared, DeclaredShape, Signature
from graphkiln.pipeline.sources import Source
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
    return sorted({_external_span(tensor)[0] for tensor in external_tensors(model)})


def read_signature(source: Source, store: Store) -> Signature:
    return signature_of(read_model(source, store))


def signature_of(model: onnx.ModelProto) -> Signature:
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {sparse.values.name for sparse in graph.sparse_initializer}
    # Before IR version 4 every initializer had to be listed as an input.
    inputs = [
        value for value in graph.input if model.ir_version >= 4 or value.name not in constants
    ]
    results = {name for node in graph.node for name in node.output if name}
    return Signature(
        inputs=tuple(_declared(value, optional=value.name in constants) for value in inputs),
        outputs=tuple(_declared(value) for value in graph.output),
        tensors=frozenset(results | constants | {value.name for value in inputs}),
        nodes=frozenset(node_name(node) for node in graph.node),
        results={node_name(node): tuple(node.output) for node in graph.node},
        ops={node_name(node): node.op_type for node in all_nodes(model)},
    )


def import_graph(source: Source, store: Store) -> Any:
    import_model = resolve_name("graphkiln.pipeline.frontends.onnx_import:import_model")
    return import_model(read_model(source, store), store)


def node_name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), "")


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return with_subgraphs([*model.graph.node, *(n for f in model.functions for n in f.node)])


def with_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    pending = list(nodes)
    for node in pending:
        pending += [inner for attribute in node.attribute for inner in attribute.g.node]
        yield node


def type_name(kind: onnx.TypeProto) -> str:
    """Name a type as `Port.dtype` does."""
    if not kind.HasField("tensor_type"):
        return _onnx_type_name(kind)
    element = kind.tensor_type.elem_type
    if element in (TensorProto.STRING, TensorProto.UNDEFINED):
        return _element_name(element)
    return _numpy_dtype(element).name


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


def _parse(data: memoryview, name: str) -> tuple[onnx.ModelProto, Spans]:
    if not data:
        raise ModelError(f"{name} is empty.", _AGAIN)
    not_onnx = ModelError(
        f"{name} is not an ONNX model.",
        "Give an .onnx file, a TensorFlow SavedModel's folder or a frozen GraphDef.",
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
    bits = _PACKED_BITS.get(tensor.data_type) or _numpy_dtype(tensor.data_type).itemsize * 8
    return -(-math.prod(tensor.dims) * bits // 8)


def _numpy_dtype(element: int) -> np.dtype[Any]:
    if element not in onnx.helper.get_all_tensor_dtypes():
        raise ModelError(
            f"The model uses element type {element}, which ONNX {onnx.__version__} does not know.",
            "Upgrade the onnx package, or export the model again.",
        )
    return onnx.helper.tensor_dtype_to_np_dtype(element)


def _element_name(element: int) -> str:
    if element != TensorProto.UNDEFINED:
        _numpy_dtype(element)
    return str(TensorProto.DataType.Name(element)).lower()


def _onnx_type_name(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element_name(kind.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element_name(kind.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_onnx_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_onnx_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            key, value = kind.map_type.key_type, kind.map_type.value_type
            return f"map({_element_name(key)},{_onnx_type_name(value)})"
        case "opaque_type":  # TensorFlow's variant, for one.
            return kind.opaque_type.name
    return "undefined"


def _declared(value: onnx.ValueInfoProto, optional: bool = False) -> Declared:
    shape: DeclaredShape | None = None
    if value.type.tensor_type.HasField("shape"):
        shape = tuple(_dimension(dimension) for dimension in value.type.tensor_type.shape.dim)
    return Declared(value.name, type_name(value.type), shape, optional)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in ("", "?") else dimension.dim_param
