"""An ONNX model's inputs and outputs as it declares them."""

import onnx

from graphkiln.pipeline.formats.onnx.files import all_nodes
from graphkiln.pipeline.graph.onnx.names import node_name, type_name
from graphkiln.pipeline.graph.signature import Declared, DeclaredShape, Signature
from graphkiln.runtime.description import Metadata, Property


def signature_of(model: onnx.ModelProto) -> Signature:
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {sparse.values.name for sparse in graph.sparse_initializer}
    # Before IR version 4 every initializer had to be listed as an input.
    inputs = [
        value for value in graph.input if model.ir_version >= 4 or value.name not in constants
    ]
    nodes = [(node_name(node), tuple(node.output)) for node in graph.node]
    results = {name for _, outputs in nodes for name in outputs if name}
    return Signature(
        inputs=tuple(_declared(value, optional=value.name in constants) for value in inputs),
        outputs=tuple(_declared(value) for value in graph.output),
        tensors=frozenset(results | constants | {value.name for value in inputs}),
        nodes=frozenset(name for name, _ in nodes),
        results=dict(nodes),
        ops={node_name(node): node.op_type for node in all_nodes(model)},
        metadata=_metadata(model),
    )


def _metadata(model: onnx.ModelProto) -> Metadata:
    return Metadata(
        producer_name=_text(model.producer_name),
        domain=_text(model.domain),
        version=model.model_version if model.HasField("model_version") else None,
        description=_text(model.doc_string),
        graph_name=_text(model.graph.name),
        graph_description=_text(model.graph.doc_string),
        properties=tuple(Property(_text(p.key), _text(p.value)) for p in model.metadata_props),
    )


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for text that is not UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def _declared(value: onnx.ValueInfoProto, optional: bool = False) -> Declared:
    shape: DeclaredShape | None = None
    if value.type.tensor_type.HasField("shape"):
        shape = tuple(_dimension(dimension) for dimension in value.type.tensor_type.shape.dim)
    return Declared(value.name, type_name(value.type), shape, optional)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in ("", "?") else dimension.dim_param
