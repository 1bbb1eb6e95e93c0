"""What one run needs for itself: native memory, and answers to its code's requests."""

import ctypes
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import native
from .arrays import Array, address, find_dtype, view
from .description import Port
from .errors import ModelError
from .frameworks import Function
from .interrupts import in_main_thread
from .signature import check_buffer_shape, fits, show_shape

_POLL_NANOSECONDS = 100_000_000  # A poll may wait 5 ms for the GIL.


class Run:
    """The values of a run whose code asks for outputs or calls framework functions."""

    def __init__(
        self,
        ports: Sequence[Port],
        functions: Sequence[Function],
        buffers: Mapping[str, Array],
        opaque: dict[str, Any],
    ) -> None:
        self._ports = ports
        self._functions = functions
        self._buffers = buffers
        self._lent: dict[int, Array] = {}  # What the last framework call gave the native code.
        self.opaque = opaque
        self.outputs: dict[int, Array] = {}

    def answer(self, request: native.Request) -> None:
        if request.kind == native.REQUEST_OUTPUT:
            self._make_output(request.index, request.outputs[0])
        else:
            self._call(self._functions[request.index], request.inputs, request.outputs)

    def _make_output(self, index: int, tensor: native.Tensor) -> None:
        port = self._ports[index]
        shape = _shape_of(tensor, port)
        if port.name in self._buffers:
            array = check_buffer_shape(port.name, self._buffers[port.name], shape)
        else:
            array = np.empty(shape, find_dtype(port.dtype))
        self.outputs[index] = array
        tensor.data = address(array)

    def _call(self, function: Function, inputs: Any, outputs: Any) -> None:
        arrays = {
            port.name: view(inputs[n].data, _shape_of(inputs[n], port), find_dtype(port.dtype))
            for n, port in enumerate(function.description.inputs)
            if not port.opaque
        }
        self._lent = call_function(function, arrays, self.opaque)
        for number, array in self._lent.items():
            outputs[number].data = address(array)
            for axis, size in enumerate(array.shape):
                outputs[number].shape[axis] = size


def call_function(
    function: Function, arrays: Mapping[str, Array], opaque: dict[str, Any]
) -> dict[int, Array]:
    """Return a function's tensors by port number. Other values come from and go to `opaque`."""
    names = [port.name for port in function.description.inputs if port.opaque]
    results = function({**arrays, **{n: opaque[n] for n in names if opaque.get(n) is not None}})
    tensors = {}
    for number, port in enumerate(function.description.outputs):
        if port.opaque:
            opaque[port.name] = results[number]
        else:
            tensors[number] = _as_declared(results[number], port, function)
    return tensors


def _shape_of(tensor: native.Tensor, port: Port) -> tuple[int, ...]:
    return tuple(tensor.shape[: len(port.shape)]) if port.shape else ()


def _as_declared(result: Any, port: Port, function: Function) -> Array:
    """Native code trusts the port's type and rank, so the framework's result must have them."""
    array: Array = np.require(result, requirements=("C", "A"))
    declared = port.shape or ()
    if array.dtype != find_dtype(port.dtype) or not fits(array.shape, declared):
        raise ModelError(
            f"The value {port.name!r} from {function.label} is {array.dtype} "
            f"{show_shape(array.shape)}, but was compiled as {port.dtype} {show_shape(declared)}.",
            hint="Correct the type and shape that the source model declares for it.",
        )
    return array


class Workspace:
    """A native context. It serves one run at a time, and keeps its memory for the next."""

    def __init__(
        self, services: native.Services, threads: int, cores: int, inputs: int, outputs: int
    ) -> None:
        self.inputs = (ctypes.c_void_p * inputs)()
        self.outputs = (ctypes.c_void_p * outputs)()
        self.run: Run | None = None
        self.error: BaseException | None = None
        self._poll: Callable[[], None] | None = None
        self._services = services
        self._server = self._serve()
        next(self._server)
        self._answer = native.Answer(self._server.send)
        self.context = services.open_context(threads, cores, self._answer, None)
        if not self.context:
            raise MemoryError
        # A context of version 1 ends before the fields that are set through this.
        self._newer_fields = self.context.contents if services.version > 1 else native.Context()

    def begin_run(self, number: int, poll: Callable[[], None] | None) -> None:
        self._poll = poll
        self._newer_fields.run = number
        # Signal handlers run in no other thread.
        self._newer_fields.poll_nanoseconds = _POLL_NANOSECONDS if poll or in_main_thread() else 0

    @contextmanager
    def timing(self, tallies: Array) -> Iterator[None]:
        """Fill a `kiln_tally` for each task of the run that is made meanwhile."""
        spans, context = np.zeros((len(tallies), 2), np.int64), self.context.contents
        try:
            context.profile, self._newer_fields.tallies = address(spans), address(tallies)
            yield
        finally:
            context.profile = self._newer_fields.tallies = None
        if not tallies.any():  # Code of version 1 notes only each task's last execution.
            starts, ends = spans.T
            tallies[:] = np.stack([starts, ends - starts, ends > 0], axis=1)

    def close(self) -> None:
        self._services.close_context(self.context)
        self._server.close()

    def _serve(self) -> Generator[None, Any, None]:
        """Answer requests, keeping any exception for the caller of the native code.

        A signal that arrives during native code raises its exception at the next Python
        instruction. In a function that would be before any `try`; a generator resumes inside one.
        So a poll needs no more than to get here.
        """
        while True:
            try:
                while True:
                    request = (yield).contents
                    if request.kind != native.REQUEST_POLL:
                        assert self.run is not None
                        self.run.answer(request)
                    elif self._poll:
                        self._poll()
                    if self.error is None:
                        request.status = native.OK
            except GeneratorExit:
                return
            except BaseException as error:
                self.error = error
