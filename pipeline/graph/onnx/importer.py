"""Turns an ONNX model into a graph: sorted, with constants as values and functions inlined."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from graphkiln.pipeline.graph import edit, limits
from graphkiln.pipeline.graph.model import Graph, Node, RawAttribute, Value
from graphkiln.pipeline.graph.onnx.names import domain_name, node_name
from graphkiln.pipeline.graph.onnx.tensors import (
    NOT_VALID,
    constant_of,
    read_tensor,
    read_weight,
)
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Store

_Functions = Mapping[tuple[str, str, str], FunctionProto]


def import_model(model: onnx.ModelProto, store: Store) -> Graph:
    """The locations of the model's external data are keys in `store`."""
    opsets = _opsets(model.opset_import)
    if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise ModelError(
            f"The model's opset is {opsets['']}, and the installed onnx knows up to {newest}.",
            hint="Upgrade the onnx package, or export the model with an older opset.",
        )
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    _count_nodes(model.graph.node, functions, {}, 0)
    importer = _Importer(functions, store, model.graph.node)
    scope = _Scope(ChainMap(), opsets)
    return importer.graph(model.graph, scope, defaults=model.ir_version >= 4)


def import_function(function: FunctionProto, caller: NodeProto, opsets: Mapping[str, int]) -> Graph:
    """Return a function's body as a graph with one input for each that the caller gives."""
    importer = _Importer({}, None, [])
    inputs = {name: Value(name) for name in caller.input if name}
    outputs = {name: Value(name) for name in caller.output if name}
    nodes = importer.inline(function, caller, _Scope(ChainMap({**inputs, **outputs}), opsets), "")
    return Graph(list(inputs.values()), list(outputs.values()), nodes)


def _count_nodes(
    nodes: Sequence[NodeProto], functions: _Functions, counts: dict[Any, int], depth: int
) -> int:
    """Check the limits without inlining, as a small file can expand exponentially."""
    limits.check_depth(depth)
    count = limits.check_nodes(len(nodes))
    for node in nodes:
        if (key := (node.domain, node.op_type, node.overload)) in functions:
            if key not in counts:
                counts[key] = _count_nodes(functions[key].node, functions, counts, depth + 1)
            count += counts[key]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                count += _count_nodes(attribute.g.node, functions, counts, depth + 1)
    return limits.check_nodes(count)


@dataclass(frozen=True)
class _Scope:
    values: ChainMap[str, Value | None]  # None is an optional input left out.
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # The caller's.
    prefix: str = ""
    depth: int = 0

    def find(self, name: str, user: str) -> Value | None:
        if name not in self.values:
            raise ModelError(f"{user} {name!r}, which nothing defines.", NOT_VALID)
        return self.values[name]

    def inputs_of(self, node: NodeProto, name: str) -> list[Value | None]:
        return [self.find(n, f"Node {name!r} reads") if n else None for n in node.input]


class _Names:
    def __init__(self, reserved: Iterable[str]) -> None:
        self._reserved = set(reserved)
        self._uses: dict[str, int] = {}

    def unique(self, wanted: str, outermost: bool) -> str:
        name = wanted
        while name in self._uses or (name in self._reserved and not (outermost and name == wanted)):
            self._uses[wanted + "~"] = count = self._uses.get(wanted + "~", 0) + 1
            name = f"{wanted}~{count}"
        self._uses[name] = 0
        return name


class _Importer:
    def __init__(
        self, functions: _Functions, store: Store | None, main: Sequence[NodeProto]
    ) -> None:
        # The main graph's names are the interface, so nothing nested may take one.
        self._value_names = _Names(name for node in main for name in node.output)
        self._node_names = _Names(map(node_name, main))
        self._functions = functions
        self._store = store

    def graph(self, proto: GraphProto, outer: _Scope, defaults: bool = False) -> Graph:
        scope = replace(outer, values=outer.values.new_child())
        tensors: list[Any] = [*proto.initializer, *proto.sparse_initializer]
        stored = {
            (t.values if isinstance(t, onnx.SparseTensorProto) else t).name: t for t in tensors
        }
        given = [info.name for info in proto.input if defaults or info.name not in stored]
        inputs = {name: self._define(name, scope) for name in given}
        makers = []
        for name, tensor in stored.items():
            if name in inputs:
                inputs[name].default = self._default(name, tensor)
            else:
                makers += self._constant(self._define(name, scope), tensor, scope)
        nodes = self._nodes(proto.node, scope)
        for info in (*proto.input, *proto.value_info, *proto.output):
            if (value := scope.values.maps[0].get(info.name)) is not None and info.HasField("type"):
                value.declared = info.type.SerializeToString()
        outputs = [scope.find(info.name, "The graph's outputs name") for info in proto.output]
        graph = Graph([*inputs.values()], [value for value in outputs if value], makers + nodes)
        edit.sort(graph)
        return graph

    def inline(
        self, function: FunctionProto, call: NodeProto, outer: _Scope, name: str
    ) -> list[Node]:
        own: ChainMap[str, Value | None] = ChainMap(dict.fromkeys(function.input))
        own.update(zip(function.input, outer.inputs_of(call, name), strict=False))
        attributes = {attribute.name: attribute for attribute in function.attribute_proto}
        attributes |= _resolve_references(call.attribute, outer)
        opsets = {**outer.opsets, **_opsets(function.opset_import)}
        scope = _Scope(own, opsets, attributes, f"{name}/", limits.check_depth(outer.depth + 1))
        nodes = self._nodes(function.node, scope)
        for formal, result in zip(function.output, call.output, strict=False):
            if result:
                source = scope.find(formal, f"Function {function.name!r} returns")
                nodes.append(self._node("Identity", name, [source], [outer.values[result]], scope))
        return nodes

    def _nodes(self, protos: Sequence[NodeProto], scope: _Scope) -> list[Node]:
        for proto in protos:  # All first, as the nodes may be out of order.
            for name in filter(None, proto.output):
                self._define(name, scope)
        return [node for proto in protos for node in self._convert(proto, scope)]

    def _convert(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        name, domain = scope.prefix + node_name(proto), domain_name(proto.domain)
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self.inline(function, proto, scope, name)
        attributes = _resolve_references(proto.attribute, scope)
        outputs = [scope.values[output] if output else None for output in proto.output]
        if proto.op_type == "Constant" and not domain and outputs and outputs[0] is not None:
            return self._constant(outputs[0], constant_of(attributes.values(), name), scope)
        node = self._node(proto.op_type, name, scope.inputs_of(proto, name), outputs, scope, domain)
        node.attributes = {key: self._attribute(a, scope) for key, a in attributes.items()}
        return [node]

    def _node(
        self,
        op: str,
        name: str,
        inputs: list[Any],
        outputs: list[Any],
        scope: _Scope,
        domain: str = "",
    ) -> Node:
        unique = self._node_names.unique(name or op, scope.depth == 0)
        version = scope.opsets.get(domain, limits.OLDEST_OPSET)
        return Node(op, inputs, outputs, {}, unique, domain, version, sources=(unique,))

    def _default(self, name: str, tensor: Any) -> Weight:
        if (weight := read_weight(tensor, self._store)) is None:
            raise ModelError(
                f"Input {name!r} is optional but not numeric, which GraphKiln cannot compile.",
                hint="Remove it from the graph's inputs, or remove its initializer.",
            )
        return weight

    def _constant(self, value: Value, tensor: Any, scope: _Scope) -> list[Node]:
        """Make a value constant. Only a string or complex tensor needs a node to produce it."""
        if (weight := read_weight(tensor, self._store)) is not None:
            value.constant, value.dtype, value.shape = weight, weight.dtype, weight.shape
            return []
        attribute = onnx.helper.make_attribute("value", read_tensor(tensor, self._store))
        node = self._node("Constant", value.name, [], [value], scope)
        node.attributes["value"] = RawAttribute(attribute.SerializeToString())
        return [node]

    def _attribute(self, attribute: AttributeProto, scope: _Scope) -> Any:
        kind = attribute.type
        if kind == AttributeProto.GRAPH:
            return self.graph(
                attribute.g, replace(scope, depth=limits.check_depth(scope.depth + 1))
            )
        if kind == AttributeProto.TENSOR and (weight := read_weight(attribute.t, self._store)):
            return weight
        value = onnx.helper.get_attribute_value(attribute)
        if kind in (AttributeProto.INT, AttributeProto.FLOAT):
            return value
        if kind in (AttributeProto.INTS, AttributeProto.FLOATS) and value:
            return list(value)
        if kind == AttributeProto.STRING and value.isascii():
            return value.decode()
        return RawAttribute(attribute.SerializeToString())

    def _define(self, name: str, scope: _Scope) -> Value:
        if name in scope.values.maps[0]:
            raise ModelError(f"The tensor {name!r} is defined twice.", NOT_VALID)
        value = Value(self._value_names.unique(scope.prefix + name, scope.depth == 0))
        scope.values[name] = value
        return value


def _resolve_references(
    attributes: Iterable[AttributeProto], scope: _Scope
) -> dict[str, AttributeProto]:
    found = (
        (a.name, scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else a)
        for a in attributes
    )
    return {name: attribute for name, attribute in found if attribute is not None}


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(opset.domain): opset.version for opset in imports}
