"""ONNX Runtime, for the nodes of an ONNX model that are not compiled."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import TensorProto, TypeProto

from graphkiln.pipeline.frameworks import check_size
from graphkiln.pipeline.frontends.onnx_export import export_model, size_name
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Symbol
from graphkiln.pipeline.graph.dtypes import BY_CODE, Array
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.options.model import Options

# Each holds a generator, whose sequence would otherwise change with what is clustered beside it.
_STAND_ALONE = frozenset(
    ["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial"]
)
_LONGEST_MESSAGE = 300


class OnnxRuntime:
    title = "ONNX Runtime"

    def __init__(self, options: Options) -> None:
        self._libraries = options.custom_op_libraries

    def translate(self, node: Node, makers: object, sweep: object) -> None:
        """An ONNX model's nodes are ONNX-level already."""

    def infer(self, node: Node) -> None:
        model = _alone(node)
        for output in model.graph.output:
            output.ClearField("type")
        found = [output.type for output in _infer_shapes(model).graph.output]
        if not all(kind.WhichOneof("value") for kind in found):
            found = self._ask_types(model) or found
        known = {size_name(s): s for v in node.reads for s in v.shape if not isinstance(s, int)}
        binds: list[Symbol] = []
        for value, kind in zip(node.results, found, strict=True):
            _adopt(value, _with_declared_rank(kind, value), known, binds, node.name)
        node.binds = tuple(binds)

    def refuse(self, node: Node) -> str | None:
        for value in (*node.reads, *node.results):
            if value.dtype and not value.constant and value.dtype.numpy.kind not in "biuf":
                return f"ONNX Runtime cannot exchange {value.dtype} tensors"
        try:
            open_session(_alone(node), self._libraries)
        except Exception as error:
            return f"ONNX Runtime says: {gist(error)}"
        return None

    def stands_alone(self, node: Node) -> bool:
        return node.op in _STAND_ALONE

    def marks(self, function: Graph) -> dict[str, bool | tuple[str, ...]]:
        return {}

    def serialise(self, function: Graph) -> bytes:
        check_size(function)
        return export_model(function).SerializeToString(deterministic=True)

    def _ask_types(self, model: onnx.ModelProto) -> list[TypeProto] | None:
        """ONNX does not know contributed and custom operators, but ONNX Runtime may."""
        try:
            outputs = open_session(model, self._libraries).get_outputs()
        except Exception:  # Placement asks again, and reports the reason.
            return None
        return [_parse_type(output.type, output.shape) for output in outputs]


def open_session(
    model: onnx.ModelProto,
    libraries: Sequence[str],
    optimise: bool = False,
    files: Mapping[str, Array] | None = None,
) -> Any:
    """Load a model on one thread, with its external data from `files`.

    This and the session raise ONNX Runtime's own errors, which share no base class.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4  # Errors come back as exceptions.
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in libraries:
        settings.register_custom_ops_library(library)
    if files:
        settings.add_external_initializers_from_files_in_memory(
            list(files), list(files.values()), [file.nbytes for file in files.values()]
        )
    return onnxruntime.InferenceSession(
        model.SerializeToString(), settings, ["CPUExecutionProvider"], enable_fallback=False
    )


def gist(error: Exception) -> str:
    """Return ONNX Runtime's message without its status codes and C++ source locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    text = re.sub(r"/\S+\.(?:cc|h):\d+ .*?\)(?: const)? ", "", text)
    return text[:_LONGEST_MESSAGE].rstrip(". ")


def _alone(node: Node) -> onnx.ModelProto:
    return export_model(Graph([], node.results, [node]), weights=False)


def _infer_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(model)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return model


def _with_declared_rank(kind: TypeProto, value: Value) -> TypeProto:
    """Fall back on what the model declares, but not on its sizes, which options may change."""
    declared = TypeProto.FromString(value.declared)
    if kind.WhichOneof("value") and (
        kind.tensor_type.HasField("shape") or not kind.HasField("tensor_type")
    ):
        return kind
    if not declared.WhichOneof("value"):
        return kind
    for size in declared.tensor_type.shape.dim:
        size.Clear()
    return declared


def _adopt(
    value: Value, kind: TypeProto, known: dict[str, Any], binds: list[Symbol], node: str
) -> None:
    tensor = kind.tensor_type
    value.declared, value.elements, value.derived_from = kind.SerializeToString(), None, None
    value.dtype = BY_CODE.get(tensor.elem_type) if tensor.HasField("shape") else None
    shape: list[Dim] = []
    for size in tensor.shape.dim if value.dtype else ():
        if size.HasField("dim_value") and size.dim_value >= 0:
            shape.append(size.dim_value)
        elif size.dim_param in known:
            shape.append(known[size.dim_param])
        else:
            binds.append(Symbol(f"{node}#size{len(binds)}", 0, dims.MAX_SIZE))
            shape.append(binds[-1])
    value.shape = tuple(shape)


def _parse_type(text: str, shape: list[Any]) -> TypeProto:
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "tensor":
        # ONNX Runtime reports a scalar and an unknown rank alike, as no dimensions.
        return onnx.helper.make_tensor_type_proto(_element(inner), shape or None)
    if kind == "map":
        key, _, item = inner.partition(",")
        return onnx.helper.make_map_type_proto(_element(key), _parse_type(item, []))
    wrap = (
        onnx.helper.make_sequence_type_proto
        if kind == "seq"
        else onnx.helper.make_optional_type_proto
    )
    return wrap(_parse_type(inner, []))


def _element(name: str) -> int:
    return int(TensorProto.DataType.Value(name.upper()))
