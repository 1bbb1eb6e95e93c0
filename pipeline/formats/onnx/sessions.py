"""Loading and running ONNX models in ONNX Runtime.

Each function imports it itself: that is slow, and a model without fallback may not need it.
"""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import onnx

from graphkiln.pipeline.formats.onnx.files import external_tensors
from graphkiln.pipeline.formats.onnx.opsets import downgrade, upgrade
from graphkiln.pipeline.graph.dtypes import Array
from graphkiln.store import Store

_LONGEST_MESSAGE = 300
_FOREIGN_TYPES = ("tensor(bfloat16", "tensor(float8")  # NumPy lacks them.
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
    from graphkiln.runtime.frameworks.onnx_runtime import load_session

    readable = restated(model)
    entries = point_at_files(readable, store) if store else {}
    data = readable.SerializeToString()
    try:
        return load_session(data, libraries, 1, entries, optimise, replaced)
    except MemoryError:
        raise
    except Exception as error:  # Its errors share no base class.
        raise Refusal(gist(error)) from None


def run_session(session: Any, feeds: Mapping[str, Any]) -> Sequence[Any]:
    from graphkiln.runtime.frameworks.onnx_runtime import run_on_bytes, stoppably

    ports = [*session.get_inputs(), *session.get_outputs()]
    if any(port.type.startswith(_FOREIGN_TYPES) for port in ports):
        return stoppably(partial(run_on_bytes, session, feeds))
    return stoppably(partial(session.run, None, feeds))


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


@cache
def newest_opset() -> int:
    from graphkiln.runtime.frameworks.onnx_runtime import ort

    schemas = ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return int(max(schema.since_version for schema in schemas if not schema.domain))


def point_at_files(model: onnx.ModelProto, store: Store) -> dict[str, str]:
    """Turn the keys of external data into paths, and return a session's entry for their folder."""
    entries = (entry for tensor in external_tensors(model) for entry in tensor.external_data)
    locations = [entry for entry in entries if entry.key == "location"]
    paths = {key: store.path(key).resolve() for key in {entry.value for entry in locations}}
    if not paths:
        return {}
    folder = os.path.commonpath([path.parent for path in paths.values()])
    for entry in locations:
        entry.value = str(paths[entry.value].relative_to(folder))
    return {_DATA_FOLDER: folder}
