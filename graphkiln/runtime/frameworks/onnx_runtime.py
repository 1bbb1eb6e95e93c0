"""ONNX Runtime's sessions. A framework function is a model with the function's ports."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array, find_dtype, view
from ..description import FrameworkFunction
from ..errors import ModelError
from ..interrupts import interruptibly

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

__all__ = ["OriginalSession", "Session", "load_session", "ort", "run_on_bytes", "stoppably"]

# The types that ONNX Runtime cannot exchange with NumPy: their ONNX number and their bits.
_NARROW_TYPES = {
    "bfloat16": (16, 16),
    "float8_e4m3fn": (17, 8),
    "float8_e4m3fnuz": (18, 8),
    "float8_e5m2": (19, 8),
    "float8_e5m2fnuz": (20, 8),
    "uint4": (21, 4),
    "int4": (22, 4),
    "float4_e2m1fn": (23, 4),
    "float8_e8m0fnu": (24, 8),
    "uint2": (25, 2),
    "int2": (26, 2),
}
_NARROW_NAMES = {number: name for name, (number, _) in _NARROW_TYPES.items()}
_LOOPS = frozenset(["Loop", "Scan", "SequenceMap"])
_BYTE = np.dtype(np.uint8)


class OriginalSession(InferenceSession):  # type: ignore[misc]
    """ONNX Runtime's own session, even after `graphkiln.patch_onnxruntime()`."""

    never_patched = True


class Session:
    def __init__(self, function: FrameworkFunction, graph: bytes, threads: int) -> None:
        for library in function.libraries:
            if not Path(library).is_file():
                raise ModelError(
                    f"The model needs the custom-op library {library}, which is not there.",
                    hint="Put the library at that path, or compile with the path that it has here.",
                )
        # Its idle threads would spin on the cores that the next native task needs.
        entries = {"session.intra_op.allow_spinning": "0"}
        # Its rewrites change results, and these nodes must compute just what the source says.
        self._session = load_session(graph, function.libraries, threads, entries, optimise=False)
        self._has_loops = not _LOOPS.isdisjoint(function.op_types)
        self._names = [port.name for port in function.outputs]
        self._narrow_inputs = [port.name for port in function.inputs if port.dtype in _NARROW_TYPES]
        self._narrow_outputs = any(port.dtype in _NARROW_TYPES for port in function.outputs)

    def run(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        # A thread would cost a small function more than its work.
        return stoppably(partial(self._run, inputs)) if self._has_loops else self._run(inputs, None)

    def _run(self, inputs: Mapping[str, Any], options: Any) -> Sequence[Any]:
        if self._narrow_outputs:
            return run_on_bytes(self._session, inputs, options)
        wrapped = {name: _to_ort(inputs[name]) for name in self._narrow_inputs}
        return list(self._session.run(self._names, {**inputs, **wrapped}, options))


def load_session(
    model: Path | bytes,
    libraries: Sequence[str],
    threads: int,
    entries: Mapping[str, str],
    optimise: bool,
    replaced: Mapping[str, Array] | None = None,
) -> Any:
    """`entries` configure the session. `replaced` has other values for external initializers."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors come back as exceptions.
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    if replaced:
        values = [_to_ort(array) for array in replaced.values()]
        options.add_external_initializers(list(replaced), values)
    for library in libraries:
        options.register_custom_ops_library(library)
    return OriginalSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def stoppably(run: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
    """Call `run` with options by which Ctrl-C ends even a long Loop."""
    options = ort.RunOptions()
    return interruptibly(partial(run, options), stop=lambda: setattr(options, "terminate", True))


def run_on_bytes(session: Any, inputs: Mapping[str, Any], options: Any) -> Sequence[Any]:
    """Run a session of tensors, also of the types that it cannot exchange with NumPy."""
    wrapped = {name: _to_ort(np.asarray(x, order="C")) for name, x in inputs.items()}
    return [_from_ort(value) for value in session.run_with_ort_values(None, wrapped, options)]


def _to_ort(array: Array) -> Any:
    if array.dtype.name not in _NARROW_TYPES:
        return ort.OrtValue.ortvalue_from_numpy(array)
    number, bits = _NARROW_TYPES[array.dtype.name]
    data = array.reshape(-1).view(_BYTE)
    if bits < 8:
        digits = np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little")
        data = np.packbits(digits, bitorder="little")
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), number)
    view(value.data_ptr(), data.shape, _BYTE)[:] = data
    return value


def _from_ort(value: Any) -> Any:
    if (name := _NARROW_NAMES.get(value.element_type())) is None:
        return value.numpy().copy()
    bits, count = _NARROW_TYPES[name][1], math.prod(value.shape())
    data = view(value.data_ptr(), [-(-count * bits // 8)], _BYTE).copy()
    if bits < 8:
        digits = np.unpackbits(data, count=count * bits, bitorder="little")
        data = np.packbits(digits.reshape(count, bits), axis=1, bitorder="little")
    return data.view(find_dtype(name)).reshape(value.shape())
