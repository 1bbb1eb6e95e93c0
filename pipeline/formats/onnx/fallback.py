"""ONNX Runtime, for the nodes of an ONNX model that are not compiled."""

from typing import Any

import onnx
from onnx import TensorProto, TypeProto, helper

from graphkiln.pipeline.formats.onnx.opsets import downgrade
from graphkiln.pipeline.formats.onnx.sessions import Refusal, newest_opset, open_session
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.onnx.export import export_model
from graphkiln.pipeline.inference.framework import declare_result
from graphkiln.pipeline.request.options import Options

# Each holds a generator, whose sequence would otherwise change with what is clustered beside it.
_STAND_ALONE = frozenset(
    ["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial"]
)


class OnnxRuntime:
    name = "onnxruntime"
    keeps_float32 = True

    def __init__(self, options: Options) -> None:
        self._libraries = options.custom_op_libraries

    def translate(self, node: Node, makers: object, sweep: object) -> None:
        """An ONNX model's nodes are ONNX-level already."""

    def infer(self, node: Node) -> None:
        model = _untyped(node)
        found = [output.type for output in _infer_shapes(model).graph.output]
        if not all(kind.WhichOneof("value") for kind in found):
            found = self._ask_types(model) or found
        for value, kind in zip(node.results, found, strict=True):
            declare_result(node, value, _with_declared_type(kind, value))

    def objection(self, node: Node) -> str | None:
        in_onnx = onnx.defs.has(node.op, node.version, node.domain)
        if in_onnx or node.domain not in ("", "com.microsoft"):
            return None
        try:
            open_session(_untyped(node), ())
        except Refusal as refusal:
            lacks_kernel = "NOT_IMPLEMENTED" in str(refusal.__context__)
            return None if lacks_kernel else f"ONNX Runtime says: {refusal}"
        return None

    def refuse(self, node: Node) -> str | None:
        for value in (*node.reads, *node.results):
            if value.dtype and not value.constant and value.dtype.numpy.kind not in "biuf":
                return f"ONNX Runtime cannot exchange {value.dtype} tensors"
        try:
            open_session(_alone(node), self._libraries)
        except Refusal as refusal:
            return f"ONNX Runtime says: {refusal}"
        return None

    def stands_alone(self, node: Node) -> bool:
        return node.op in _STAND_ALONE

    def marks(self, function: Graph) -> dict[str, bool | tuple[str, ...]]:
        return {"op_types": tuple(sorted({node.op for node in function.all_nodes()}))}

    def serialise(self, function: Graph) -> bytes:
        model = export_model(function)
        downgrade(model, newest_opset())
        return model.SerializeToString(deterministic=True)

    def _ask_types(self, model: onnx.ModelProto) -> list[TypeProto] | None:
        """ONNX does not know contributed and custom operators, but ONNX Runtime may."""
        try:
            outputs = open_session(model, self._libraries).get_outputs()
        except Refusal:  # Placement asks again, and reports the reason.
            return None
        return [_parse_type(output.type, output.shape) for output in outputs]


def _alone(node: Node) -> onnx.ModelProto:
    return export_model(Graph([], node.results, [node]), weights=False)


def _untyped(node: Node) -> onnx.ModelProto:
    model = _alone(node)
    for output in model.graph.output:
        output.ClearField("type")
    return model


def _infer_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(model)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return model


def _with_declared_type(kind: TypeProto, value: Value) -> TypeProto:
    if kind.WhichOneof("value"):
        return kind
    # The declared shape may be stale, even in its rank, and ONNX Runtime holds no run to it.
    declared = TypeProto.FromString(value.declared)
    if declared.HasField("tensor_type"):
        declared.tensor_type.ClearField("shape")
    return declared


def _parse_type(text: str, shape: list[Any]) -> TypeProto:
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "tensor":
        # ONNX Runtime reports a scalar and an unknown rank alike, as no dimensions.
        return helper.make_tensor_type_proto(_element(inner), shape or None)
    if kind == "map":
        key, _, item = inner.partition(",")
        return helper.make_map_type_proto(_element(key), _parse_type(item, []))
    wrap = helper.make_sequence_type_proto if kind == "seq" else helper.make_optional_type_proto
    return wrap(_parse_type(inner, []))


def _element(name: str) -> int:
    return int(TensorProto.DataType.Value(name.upper()))
