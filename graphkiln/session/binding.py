"""IO binding, and OrtValues, for a compiled model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.runtime.arrays import Array, find_dtype, view
from graphkiln.runtime.frameworks.onnx_runtime import ort
from graphkiln.session.interface import Interface

C = ort.capi._pybind_state

_CPU = ort.OrtDevice.make("cpu", 0)._get_c_device()
_ELEMENT_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16",
}  # fmt: skip


class Binding:
    """What an `onnxruntime.IOBinding` holds in place of the native `SessionIOBinding`."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}  # The caller's memory, as an array or OrtValue, or None.
        self._results: dict[str, Any] = {}

    def bind_input(self, name: str, *value_or_place: Any) -> None:
        interface = self._interface
        if name not in (argument.name for argument in (*interface.inputs, *interface.overridable)):
            raise RuntimeError(f"Failed to find input name in the mapping: {name}")
        is_place = len(value_or_place) > 1
        self.inputs[name] = _at(*value_or_place) if is_place else value_or_place[0]

    bind_ortvalue_input = bind_input

    def bind_output(self, name: str, device: Any, *place: Any) -> None:
        _require_cpu(device)
        self.bind_ortvalue_output(name, _at(device, *place) if place else None)

    def bind_ortvalue_output(self, name: str, value: Any) -> None:
        self.outputs[name] = value
        self._results.pop(name, None)

    def deliver(self, results: Mapping[str, Any]) -> None:
        for name, bound in self.outputs.items():
            result = self._results[name] = results[name]
            if bound is None:
                continue
            buffer = _memory_of(bound)
            if (buffer.dtype, buffer.shape) != (result.dtype, result.shape):
                raise RuntimeError(
                    f"Output {name!r} is {result.dtype} {list(result.shape)}, but the memory that "
                    f"is bound to it is {buffer.dtype} {list(buffer.shape)}."
                )
            buffer[...] = result

    def get_outputs(self) -> Any:
        return as_ort_values(self._latest())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.copy() for value in self._latest()]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def _latest(self) -> list[Any]:
        if unset := [n for n, b in self.outputs.items() if b is None and n not in self._results]:
            raise RuntimeError(f"Output {unset[0]!r} has no value until the model has run.")
        return [
            self._results[name] if bound is None else _memory_of(bound)
            for name, bound in self.outputs.items()
        ]


def as_ort_values(values: Iterable[Any]) -> Any:
    vector = C.OrtValueVector()
    for value in values:
        vector.push_back(_as_ort_value(value))
    return vector


def _as_ort_value(array: Any) -> Any:
    """Return a copy that ONNX Runtime owns, since a vector keeps no array alive."""
    if not (isinstance(array, np.ndarray) and array.dtype.kind in "biuf"):
        raise RuntimeError("Only a numeric tensor can be returned as an OrtValue. Use `run`.")
    value = C.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, _CPU)
    _memory_of(value)[...] = array
    return value


def _memory_of(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return value
    return view(value.data_ptr(), value.shape(), _dtype(value.element_type()))


def _at(device: Any, element_type: Any, shape: Sequence[int], pointer: int) -> Array:
    _require_cpu(device)
    if not pointer and all(shape):
        raise RuntimeError("The pointer to the bound memory is null.")
    return view(pointer, tuple(shape), _dtype(element_type))


def _dtype(element_type: Any) -> np.dtype[Any]:
    """Take NumPy's type or ONNX's number for it."""
    is_number = isinstance(element_type, int)
    return find_dtype(_ELEMENT_TYPES[element_type] if is_number else np.dtype(element_type).name)


def _require_cpu(device: Any) -> None:
    if device.device_type() != _CPU.device_type():
        raise RuntimeError("A compiled model can be bound only to the CPU's memory.")
