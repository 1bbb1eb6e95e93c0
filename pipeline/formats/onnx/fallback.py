"""ONNX Runtime, for the nodes of an ONNX model that are not compiled."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import TensorProto, TypeProto

from graphkiln.pipeline.engines.framework.fallback import check_size
from graphkiln.pipeline.formats.onnx.files import external_tensors
from graphkiln.pipeline.formats.onnx.opsets import downgrade, upgrade
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Symbol
from graphkiln.pipeline.graph.dtypes import BY_CODE, Array
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.onnx.export import export_model, size_name
from graphkiln.pipeline.request.options import Options
from graphkiln.store import Store

# Each holds a generator, whose sequence would otherwise change with what is clustered beside it.
_STAND_ALONE = frozenset(
    ["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial"]
)
_LONGEST_MESSAGE = 300
DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class Refusal(Exception):
    """ONNX Runtime does not load a model. The message is the gist of its reason."""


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
        known = {size_name(s): s for v in node.reads for s in v.shape if not isinstance(s, int)}
        binds: list[Symbol] = []
        for value, kind in zip(node.results, found, strict=True):
            _adopt(value, _with_declared_type(kind, value), known, binds, node.name)
        node.binds = tuple(binds)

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
        check_size(function)
        model = export_model(function)
        downgrade(model, _newest_opset())
        return model.SerializeToString(deterministic=True)

    def _ask_types(self, model: onnx.ModelProto) -> list[TypeProto] | None:
        """ONNX does not know contributed and custom operators, but ONNX Runtime may."""
        try:
            outputs = open_session(model, self._libraries).get_outputs()
        except Refusal:  # Placement asks again, and reports the reason.
            return None
        return [_parse_type(output.type, output.shape) for output in outputs]


def open_session(
    model: onnx.ModelProto,
    libraries: Sequence[str],
    optimise: bool = False,
    *,
    store: Store | None = None,
    replaced: Mapping[str, Array] | None = None,
) -> Any:
    """Load a model on one thread, or raise Refusal.

    The locations of its external data are keys in `store`. `replaced` has other values for external
    initializers of the main graph. The session raises ONNX Runtime's errors, which share no base.
    """
    onnxruntime = _import_onnxruntime()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4  # Errors come back as exceptions.
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    readable = restated(model)
    if store and (folder := point_at_files(readable, store)):
        settings.add_session_config_entry(DATA_FOLDER, folder)
    if replaced:
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in replaced.values()]
        settings.add_external_initializers(list(replaced), values)
    data = readable.SerializeToString()
    try:
        for library in libraries:
            settings.register_custom_ops_library(library)
        return onnxruntime.InferenceSession(
            data, settings, ["CPUExecutionProvider"], enable_fallback=False
        )
    except MemoryError:
        raise
    except Exception as error:  # Its errors share no base class.
        raise Refusal(gist(error)) from None


def restated(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in opsets that ONNX Runtime reads."""
    readable = copy.deepcopy(model)
    upgrade(readable)
    downgrade(readable, _newest_opset())
    return readable


def gist(error: Exception) -> str:
    """Return ONNX Runtime's message without its status codes and C++ source locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    text = re.sub(r"/\S+\.(?:cc|h):\d+ .*?\)(?: const)? ", "", text)
    return text[:_LONGEST_MESSAGE].rstrip(". ")


def _import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime  # Slow to import, and a model without fallback may not need it.

    return onnxruntime


@cache
def _newest_opset() -> int:
    schemas = _import_onnxruntime().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return int(max(schema.since_version for schema in schemas if not schema.domain))


def point_at_files(model: onnx.ModelProto, store: Store) -> str | None:
    """Turn the keys of external data into paths, and return the folder that they start from."""
    entries = (entry for tensor in external_tensors(model) for entry in tensor.external_data)
    locations = [entry for entry in entries if entry.key == "location"]
    paths = {key: store.path(key).resolve() for key in {entry.value for entry in locations}}
    if not paths:
        return None
    folder = os.path.commonpath([path.parent for path in paths.values()])
    for entry in locations:
        entry.value = str(paths[entry.value].relative_to(folder))
    return folder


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
