"""Framework functions in ONNX Runtime: serialised models whose inputs and outputs are the ports."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array, find_dtype, view
from ..description import FrameworkFunction, Port
from ..errors import ModelError
from ..interrupts import interruptibly

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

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
_LOOPS = frozenset(["Loop", "Scan", "SequenceMap"])
_BYTE = np.dtype(np.uint8)


class Session:
    def __init__(self, function: FrameworkFunction, graph: bytes, threads: int) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # Errors come back as exceptions.
        # Its rewrites change results, and these nodes must compute just what the source says.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Its idle threads would spin on the cores that the next native task needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        for library in function.libraries:
            if not Path(library).is_file():
                raise ModelError(
                    f"The model needs the custom-op library {library}, which is not there.",
                    hint="Put the library at that path, or compile with the path that it has here.",
                )
            options.register_custom_ops_library(library)
        self._session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._session.disable_fallback()
        self._has_loops = not _LOOPS.isdisjoint(function.op_types)
        self._outputs = function.outputs
        self._names = [port.name for port in function.outputs]
        self._narrow_inputs = [port.name for port in function.inputs if port.dtype in _NARROW_TYPES]
        self._narrow_outputs = any(port.dtype in _NARROW_TYPES for port in function.outputs)

    def run(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        if not self._has_loops:  # A thread would cost a small function more than its work.
            return self._run(inputs, None)
        options = ort.RunOptions()
        return interruptibly(
            lambda: self._run(inputs, options), stop=lambda: setattr(options, "terminate", True)
        )

    def _run(self, inputs: Mapping[str, Any], options: Any) -> Sequence[Any]:
        if not self._narrow_outputs:
            wrapped = {name: _to_ort(inputs[name]) for name in self._narrow_inputs}
            return list(self._session.run(self._names, {**inputs, **wrapped}, options))
        wrapped = {name: _to_ort(value) for name, value in inputs.items()}
        results = self._session.run_with_ort_values(self._names, wrapped, options)
        return [_from_ort(*pair) for pair in zip(results, self._outputs, strict=True)]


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


def _from_ort(value: Any, port: Port) -> Any:
    if port.dtype not in _NARROW_TYPES:
        return value.numpy().copy()
    bits, count = _NARROW_TYPES[port.dtype][1], math.prod(value.shape())
    data = view(value.data_ptr(), [-(-count * bits // 8)], _BYTE).copy()
    if bits < 8:
        digits = np.unpackbits(data, count=count * bits, bitorder="little")
        data = np.packbits(digits.reshape(count, bits), axis=1, bitorder="little")
    return data.view(find_dtype(port.dtype)).reshape(value.shape())
