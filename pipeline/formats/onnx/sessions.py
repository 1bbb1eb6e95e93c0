"""Loading ONNX models in ONNX Runtime."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from graphkiln.pipeline.formats.onnx.files import external_tensors
from graphkiln.pipeline.formats.onnx.opsets import downgrade, upgrade
from graphkiln.pipeline.graph.dtypes import Array
from graphkiln.store import Store

_LONGEST_MESSAGE = 300
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class Refusal(Exception):
    """ONNX Runtime does not load a model. The message is the gist of its reason."""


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
    readable = restated(model)
    folder = point_at_files(readable, store) if store else None
    data = readable.SerializeToString()
    try:
        return load_session(data, libraries, 1, optimise, folder, replaced)
    except MemoryError:
        raise
    except Exception as error:  # Its errors share no base class.
        raise Refusal(gist(error)) from None


def load_session(
    model: Path | bytes,
    libraries: Sequence[str],
    threads: int,
    optimise: bool,
    data_folder: str | None,
    replaced: Mapping[str, Array] | None = None,
) -> Any:
    """Load a model as it is, or raise one of ONNX Runtime's own errors."""
    onnxruntime = _import_onnxruntime()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4  # Errors come back as exceptions.
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if data_folder:
        settings.add_session_config_entry(_DATA_FOLDER, data_folder)
    if replaced:
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in replaced.values()]
        settings.add_external_initializers(list(replaced), values)
    for library in libraries:
        settings.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(
        model, settings, ["CPUExecutionProvider"], enable_fallback=False
    )


def restated(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in opsets that ONNX Runtime reads."""
    readable = copy.deepcopy(model)
    upgrade(readable)
    downgrade(readable, newest_opset())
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
def newest_opset() -> int:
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
