"""Writes nodes as an ONNX model again: for ONNX Runtime to run, or for people to look at."""

from typing import Any

import onnx
from onnx import AttributeProto, helper, numpy_helper

from graphkiln.pipeline.graph import dims, limits
from graphkiln.pipeline.graph.model import Graph, Node, RawAttribute, Value
from graphkiln.pipeline.graph.onnx.names import type_name
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.description import Default, Port

_OLDEST_IR_VERSION = 8


def export_model(graph: Graph, weights: bool = True) -> onnx.ModelProto:
    """Without `weights`, large constants become inputs, which is enough to infer types."""
    proto = _graph(graph)
    for value in graph.outer_values():
        if value.constant is not None and (weights or value.constant.key is None):
            proto.initializer.append(numpy_helper.from_array(value.constant.array(), value.name))
        else:
            proto.input.append(value_info(value))
    versions = {"": limits.OLDEST_OPSET}
    for node in graph.all_nodes():
        versions[node.domain] = max(versions.get(node.domain, 1), _oldest_version(node))
    opsets = [helper.make_opsetid(domain, version) for domain, version in sorted(versions.items())]
    ir_version = max(
        helper.find_min_ir_version_for(opsets, ignore_unknown=True), _OLDEST_IR_VERSION
    )
    return helper.make_model(proto, opset_imports=opsets, ir_version=ir_version)


def export_node(node: Node) -> onnx.NodeProto:
    inputs, outputs = ([v.name if v else "" for v in side] for side in (node.inputs, node.outputs))
    proto = helper.make_node(node.op, inputs, outputs, node.name, domain=node.domain or None)
    proto.attribute.extend(_attribute(name, value) for name, value in node.attributes.items())
    return proto


def size_name(size: dims.Expr) -> str:
    name = dims.describe(size)
    return name if isinstance(size, dims.Symbol) else f"{name}#{size.digest % 2**32:x}"


def type_of(value: Value) -> onnx.TypeProto:
    if value.dtype is None:
        return onnx.TypeProto.FromString(value.declared)
    shape = [size if isinstance(size, int) else size_name(size) for size in value.shape]
    return helper.make_tensor_type_proto(value.dtype.code, shape)


def value_info(value: Value) -> onnx.ValueInfoProto:
    kind = type_of(value)
    return onnx.ValueInfoProto(name=value.name, type=kind if kind.WhichOneof("value") else None)


def describe_port(value: Value, name: str, default: Default | None = None) -> Port:
    if value.dtype is not None:
        shape = tuple(n if isinstance(n, int) else dims.describe(n) for n in value.shape)
        return Port(name, value.dtype.name, shape, default=default, host_only=value.host_only)
    declared = onnx.TypeProto.FromString(value.declared)
    sizes = tuple(
        size.dim_value if size.HasField("dim_value") else size.dim_param or "?"
        for size in declared.tensor_type.shape.dim
    )
    ranked = declared.tensor_type.HasField("shape")
    return Port(name, type_name(declared), sizes if ranked else None, opaque=True)


def _graph(graph: Graph) -> onnx.GraphProto:
    nodes = [export_node(node) for node in graph.nodes]
    inputs = [value_info(value) for value in graph.inputs]
    outputs = [value_info(value) for value in graph.outputs]
    return helper.make_graph(nodes, "graph", inputs, outputs)


def _subgraph(graph: Graph) -> onnx.GraphProto:
    """A subgraph must itself produce each of its outputs, and each only once."""
    proto = _graph(graph)
    produced = {value for node in graph.nodes for value in node.results}
    for number, (value, info) in enumerate(zip(graph.outputs, proto.output, strict=True)):
        if value not in produced:
            info.name = f"{value.name}~output{number}"
            proto.node.append(helper.make_node("Identity", [value.name], [info.name]))
        produced.discard(value)
    return proto


def _attribute(name: str, value: Any) -> AttributeProto:
    if isinstance(value, RawAttribute):
        attribute = AttributeProto.FromString(value.data)
        attribute.name = name
        return attribute
    if isinstance(value, Weight):
        value = numpy_helper.from_array(value.array())
    return helper.make_attribute(name, _subgraph(value) if isinstance(value, Graph) else value)


def _oldest_version(node: Node) -> int:
    """Return the first opset in which the node means what it does, as ONNX Runtime lags ONNX."""
    if not onnx.defs.has(node.op, node.version, node.domain):
        return node.version
    return int(onnx.defs.get_schema(node.op, node.version, node.domain).since_version)
