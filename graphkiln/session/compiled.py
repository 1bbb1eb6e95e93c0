"""A compiled model in the place of ONNX Runtime's native session, which is `session._sess`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphkiln.runtime.errors import GraphKilnError
from graphkiln.runtime.model import Model, run_polling
from graphkiln.session.binding import Binding, C, as_ort_values
from graphkiln.session.interface import Interface, ModelMetadata, as_arrays
from graphkiln.session.options import CPU

Feeds = Mapping[str, Any]


class Compiled:
    """Runs a .kiln file. ONNX Runtime's Python classes use the names here, and its arguments."""

    get_profiling_start_time_ns = 0

    def __init__(self, model: Model, interface: Interface, options: Any) -> None:
        self.model, self.interface = model, interface
        self.refusal: str | None = None
        self.session_options = options
        self.inputs_meta, self.outputs_meta = interface.inputs, interface.outputs
        self.overridable_initializers = interface.overridable
        self.model_meta = ModelMetadata.of(model.metadata)
        memory = C.OrtMemoryInfo(
            "Cpu", C.OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 0, C.OrtMemType.DEFAULT
        )
        devices = [device for device in C.get_ep_devices() if device.ep_name == CPU]
        self.input_meminfos = [memory] * len(interface.inputs)
        self.output_meminfos = [memory] * len(interface.outputs)
        self.input_epdevices = devices[:1] * len(interface.inputs)
        self._names = [argument.name for argument in interface.outputs]

    def run(self, names: Sequence[str] | None, feeds: Feeds, options: Any) -> list[Any]:
        for value in feeds.values():
            if type(value) is not np.ndarray:
                feeds = as_arrays(feeds, self.model.inputs)
                break
        try:
            if options is None:
                results = self.model.run(feeds)
            else:
                _heed(options)
                results = run_polling(self.model, feeds, partial(_heed, options))
        except GraphKilnError as error:
            return self._settle(error, names or self._names, feeds, options)
        try:
            return [results[name] for name in names or self._names]
        except KeyError as error:
            raise _invalid(f"Invalid output name:{error.args[0]}") from None

    def run_async(
        self,
        names: Sequence[str],
        feeds: Feeds,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        options: Any,
    ) -> None:
        def work(feeds: Feeds) -> None:
            try:
                results, fault = self.run(names, feeds, options), ""
            except Exception as error:
                results, fault = [], str(error)
            callback(results, user_data, fault)

        threading.Thread(target=work, args=[dict(feeds)]).start()

    def run_with_ort_values(self, feeds: Feeds, names: Sequence[str], options: Any) -> Any:
        return as_ort_values(self.run(names, feeds, options))

    def run_with_ortvaluevector(
        self, options: Any, inputs: list[str], feeds: Any, outputs: list[str], fetches: Any, _: Any
    ) -> None:
        for value in self.run_with_ort_values(
            dict(zip(inputs, feeds, strict=True)), outputs, options
        ):
            fetches.push_back(value)

    def run_with_iobinding(self, binding: Binding, options: Any) -> None:
        try:
            if not (names := [*binding.outputs]):
                raise C.InvalidArgument("At least one output should be requested.")
            binding.deliver(dict(zip(names, self.run(names, binding.inputs, options), strict=True)))
        except (C.Fail, C.InvalidArgument, C.RuntimeException) as error:
            raise RuntimeError(f"Error in execution: {error}") from None

    def create_ortvalue_from_shape_and_type(self, *arguments: Any) -> Any:
        return C.OrtValue.ortvalue_from_shape_and_type(*arguments)

    def create_ortvalue_from_shape_and_onnx_type(self, *arguments: Any) -> Any:
        return C.OrtValue.ortvalue_from_shape_and_onnx_type(*arguments)

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def is_webgpu_graph_capture_enabled(self) -> bool:
        return False

    def webgpu_context_id(self) -> int:
        return -1

    def end_profiling(self) -> str:
        return ""

    def get_tuning_results(self) -> list[Any]:
        return []

    def _settle(
        self, error: GraphKilnError, names: Sequence[str], feeds: Feeds, options: Any
    ) -> list[Any]:
        """Answer for inputs that the model has refused."""
        raise _invalid(str(error)) from None


def _invalid(message: str) -> Exception:
    error: Exception = C.InvalidArgument(f"[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : {message}")
    return error


def _heed(options: Any) -> None:
    if options.terminate:
        raise C.Fail(
            "[ONNXRuntimeError] : 1 : FAIL : Exiting due to terminate flag being set to true."
        )
