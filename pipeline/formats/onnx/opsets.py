"""Restates an ONNX model in other opsets: those that we read, or that ONNX Runtime does.

Old models are not left to onnx.version_converter. It refuses Gemm and arithmetic on free
dimensions, and turns PRelu's slopes by channel into slopes by column.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, version_converter
from onnx.shape_inference import InferenceError, infer_shapes

from graphkiln.pipeline.formats.onnx.files import all_nodes, with_subgraphs
from graphkiln.pipeline.graph.limits import OLDEST_OPSET
from graphkiln.pipeline.graph.onnx.names import domain_name, node_name
from graphkiln.runtime.errors import ModelError

_STANDARD = ("", "ai.onnx")
_DROPPED_ATTRIBUTES = ("consumed_inputs", "is_test", "output_sequence", "broadcast")
_BINARY_OPS = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")


def upgrade(model: ModelProto) -> None:
    """Give every domain an opset, and bring the standard one up to the oldest that we read."""
    _import_missing_domains(model)
    opset = next((opset for opset in model.opset_import if opset.domain in _STANDARD), None)
    if opset is None or opset.version >= OLDEST_OPSET:
        return
    model.ir_version = max(model.ir_version, 3)
    _rewrite(model.graph, partial(_to_opset_6, version=opset.version))
    opset.version = 6  # Shape inference knows too little of those before it.
    _rewrite(model.graph, partial(_to_opset_7, ranks=_ranks(model)))
    opset.version = OLDEST_OPSET


def downgrade(model: ModelProto, newest: int) -> None:
    """Lower the standard opset to `newest`, if the model can be stated there."""
    imports = [*model.opset_import, *(o for f in model.functions for o in f.opset_import)]
    too_new = [opset for opset in imports if opset.domain in _STANDARD and opset.version > newest]
    if not too_new:
        return
    ops = {node.op_type for node in all_nodes(model) if node.domain in _STANDARD}
    version = max(opset.version for opset in too_new)
    schemas = [onnx.defs.get_schema(op, version) for op in ops if onnx.defs.has(op, version)]
    if all(schema.since_version <= newest for schema in schemas):
        for opset in too_new:
            opset.version = newest
    elif not model.functions:  # The converter does not look into them.
        with suppress(RuntimeError, version_converter.ConvertError, InferenceError):
            model.CopyFrom(version_converter.convert_version(model, newest))


def _import_missing_domains(model: ModelProto) -> None:
    """Take the newest opset of each, as ONNX Runtime does."""
    if not model.opset_import:  # Before IR version 3 there was only one.
        model.opset_import.add(version=1)
    imported = {domain_name(opset.domain) for opset in model.opset_import}
    known = onnx.defs.C.schema_version_map()
    for domain in sorted({domain_name(node.domain) for node in all_nodes(model)} - imported):
        model.opset_import.add(domain=domain, version=known.get(domain, (1, 1))[1])


def _graphs(main: GraphProto) -> list[GraphProto]:
    nested = (a.g for node in with_subgraphs(main.node) for a in node.attribute if a.HasField("g"))
    return [main, *nested]


def _rewrite(main: GraphProto, change: Callable[[NodeProto], Iterator[NodeProto]]) -> None:
    """`change` edits a node, and yields the new nodes that must precede it."""
    for graph in _graphs(main):
        for position, node in reversed(list(enumerate(graph.node))):
            for added in reversed(list(change(node))) if node.domain in _STANDARD else ():
                graph.node.insert(position, added)


def _to_opset_6(node: NodeProto, version: int) -> Iterator[NodeProto]:
    match node.op_type:
        case "Pad" if version < 2:
            _set(node, "pads", _take(node, "paddings"))
        case "LpPool" | "GlobalLpPool" if version < 2 and _get(node, "p", 2.0) % 1 == 0:
            _set(node, "p", int(_take(node, "p", 2)))
        case "Concat" if version < 4:
            _set(node, "axis", _take(node, "axis", 1))
        case "Reshape" if version < 5:
            sizes = _take(node, "shape", [])
            shape = helper.make_tensor("", TensorProto.INT64, [len(sizes)], sizes)
            node.input.append(f"{node_name(node)}~shape")
            yield helper.make_node("Constant", [], node.input[-1:], value=shape)
        case "Cast" if isinstance(name := _get(node, "to"), bytes):
            codes = {key.encode(): code for key, code in TensorProto.DataType.items()}
            _set(node, "to", codes.get(name.upper(), name))


def _to_opset_7(node: NodeProto, ranks: dict[str, int]) -> Iterator[NodeProto]:
    if node.op_type in _BINARY_OPS:
        axis = _take(node, "axis", -1)
        if _get(node, "broadcast") and axis >= 0:
            yield from _align(node, axis, ranks)
    elif node.op_type == "PRelu":
        yield from _align(node, 1, ranks)
    elif node.op_type == "Upsample":
        scales = [_take(node, name, 1.0) for name in ("height_scale", "width_scale")]
        _set(node, "scales", [1.0, 1.0, *scales])
        _set(node, "mode", _take(node, "mode", b"nearest").removeprefix(b"bi"))
    for name in _DROPPED_ATTRIBUTES:
        _take(node, name)


def _align(node: NodeProto, axis: int, ranks: dict[str, int]) -> Iterator[NodeProto]:
    """Make the second operand start at `axis` of the first, now that their ends are aligned."""
    if len(node.input) != 2 or not ranks.keys() >= set(node.input):
        raise ModelError(
            f"{node.op_type} node {node_name(node)!r} is of an opset before {OLDEST_OPSET}, and "
            "broadcasts operands whose ranks are not known.",
            hint="Declare the shapes of its inputs, or export the model with a newer opset.",
        )
    full, own = (ranks[name] for name in node.input)
    if axes := list(range(own, full - axis)):
        operand, node.input[1] = node.input[1], f"{node.output[0]}~aligned"
        yield helper.make_node("Unsqueeze", [operand], node.input[1:], axes=axes)


def _ranks(model: ModelProto) -> dict[str, int]:
    ranks = {}
    for graph in _graphs(infer_shapes(model).graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.type.tensor_type.HasField("shape"):
                ranks[value.name] = len(value.type.tensor_type.shape.dim)
        ranks |= {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    return ranks


def _get(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def _take(node: NodeProto, name: str, default: Any = None) -> Any:
    value = _get(node, name, default)
    for attribute in [a for a in node.attribute if a.name == name]:
        node.attribute.remove(attribute)
    return value


def _set(node: NodeProto, name: str, value: Any) -> None:
    _take(node, name)
    if value is not None:
        node.attribute.append(helper.make_attribute(name, value))
