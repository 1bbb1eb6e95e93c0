"""A .kiln file whose native code runs in a guest. Its framework functions run here."""

import ctypes
import itertools
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.verify.emulation.guest import Guest, start_guest
from graphkiln.runtime import native, signature
from graphkiln.runtime.arrays import Array, find_dtype
from graphkiln.runtime.codings import Coder, native_gear
from graphkiln.runtime.container import PROVENANCE, Container, Kind
from graphkiln.runtime.description import Description, Gear, Port
from graphkiln.runtime.errors import BuildError, InputError
from graphkiln.runtime.frameworks import Function, open_functions
from graphkiln.runtime.program import explain_status, has_constant_shape
from graphkiln.runtime.weights import open_weights
from graphkiln.runtime.workspace import call_function

# Emulation runs at some 0.2 GFLOP/s, and a large model must not hold a worker for hours.
TIME_LIMIT = 300

_THREADS = 2
_RTLD_NOW = 2
_TENSOR = struct.Struct("<2q")  # kiln_tensor


@contextmanager
def emulate(path: Path, seconds: float = TIME_LIMIT) -> Iterator["EmulatedModel"]:
    """Load a model under qemu-user. This, or any run, may raise `CannotEmulate`."""
    with Container(path) as container:
        description = container.description(skip=PROVENANCE)
        with start_guest(find_target(description.target), seconds) as guest:
            yield EmulatedModel(container, description, guest)


class _Memory:
    """Arrays in the guest, which last until `clear`."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self._malloc, self._free = guest.find("malloc"), guest.find("free")
        self._blocks: list[int] = []

    def reserve(self, size: int) -> int:
        """Return a block on a cache line's boundary, as the weights must be."""
        if not (block := self.guest.call(self._malloc, size + 64)):
            raise MemoryError
        self._blocks.append(block)
        return block + -block % 64

    def put(self, array: Array) -> int:
        self.guest.write(address := self.reserve(array.nbytes), array.tobytes())
        return address

    def put_words(self, words: Sequence[int]) -> int:
        return self.put(np.array(words, np.int64))

    def get(self, address: int, shape: Sequence[Any], dtype: str) -> Array:
        data = self.guest.read(address, _size(shape, dtype))
        return np.frombuffer(data, find_dtype(dtype)).reshape(shape).copy()

    def tensor(self, tensors: int, number: int, port: Port) -> tuple[int, list[int]]:
        """Return the data's address and the shape of one of an array of `kiln_tensor`."""
        data, shape = self.get(tensors + number * _TENSOR.size, [2], "int64").tolist()
        return data, self.get(shape, [len(port.shape or ())], "int64").tolist()

    def clear(self) -> None:
        while self._blocks:
            self.guest.call(self._free, self._blocks.pop())


def _size(shape: Sequence[Any], dtype: str) -> int:
    return int(math.prod(shape)) * find_dtype(dtype).itemsize


class EmulatedModel:
    def __init__(self, container: Container, description: Description, guest: Guest) -> None:
        self._guest, self._memory = guest, _Memory(guest)
        self._ports = description.gears[0].inputs
        self._coders = [Coder(gear) for gear in description.gears]
        self._gears = [native_gear(gear) for gear in description.gears]
        self._functions = open_functions(description.functions, container.read(Kind.FUNCTIONS), 1)
        with open_weights(container) as weights:
            self._weights = end = _Memory(guest).reserve(weights.size)
            for chunk in weights.chunks():
                guest.write(end, bytes(chunk))
                end += len(chunk)
        (guest.folder / "code.so").write_bytes(container.read(Kind.CODE))
        self._library = guest.call(guest.find("dlopen"), guest.note("./code.so"), _RTLD_NOW)
        if not self._library:
            raise BuildError(
                f"The native code of {container.path} does not load under qemu-user.",
                hint="This is a fault in GraphKiln. Please report it, with the model if you can.",
            )
        open_context = guest.find("kiln_context_open", self._library)
        self._context = guest.call(open_context, _THREADS, _THREADS, guest.answer, 0)
        self._runs = itertools.count()
        self._version = guest.call(guest.find("kiln_services_version", self._library))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        ports, memory = self._ports, self._memory
        signature.check_names(inputs, ports)
        values = [self._coders[0].accept(port, inputs.get(port.name)) for port in ports]
        shapes = [getattr(value, "shape", None) for value in values]
        number, dimensions = signature.choose_gear(self._gears, shapes)
        gear = self._gears[number]

        memory.clear()
        pairs = list(zip(gear.inputs, values, strict=True))
        run = _Run(gear, self._functions, memory, {p.name: v for p, v in pairs if p.opaque})
        sources = [self._place(port, value) for port, value in pairs]
        results = [
            run.make_output(p, p.shape or ()) if has_constant_shape(p) else 0 for p in gear.outputs
        ]
        arguments = map(memory.put_words, (dimensions, sources, results))
        if self._version > 1:
            place = self._context + native.Context.run.offset
            self._guest.write(place, struct.pack("<q", next(self._runs)))
        entry = self._guest.find(gear.entry, self._library)
        result = self._guest.call(
            entry, self._context, self._weights, *arguments, answer=run.answer
        )
        if status := ctypes.c_int32(result).value:
            raise run.error or explain_status(status, gear)
        return self._coders[number].decode({port.name: run.result(port) for port in gear.outputs})

    def _place(self, port: Port, value: Any) -> int:
        if port.opaque:
            return 0
        if value is None and port.default:
            return self._weights + port.default.offset
        return self._memory.put(value)


class _Run:
    def __init__(
        self, gear: Gear, functions: Sequence[Function], memory: _Memory, opaque: dict[str, Any]
    ) -> None:
        self._gear, self._functions, self._memory, self._opaque = gear, functions, memory, opaque
        self._outputs: dict[str, tuple[int, Sequence[Any]]] = {}
        self.error: InputError | None = None

    def make_output(self, port: Port, shape: Sequence[Any]) -> int:
        if port.name not in self._outputs:
            self._outputs[port.name] = self._memory.reserve(_size(shape, port.dtype)), shape
        return self._outputs[port.name][0]

    def result(self, port: Port) -> Any:
        if port.opaque:
            return self._opaque[port.name]
        return self._memory.get(*self._outputs[port.name], port.dtype)

    def answer(self, address: int) -> None:
        guest = self._memory.guest
        request = native.Request.from_buffer_copy(
            guest.read(address, ctypes.sizeof(native.Request))
        )
        inputs, outputs = (
            ctypes.cast(p, ctypes.c_void_p).value or 0 for p in (request.inputs, request.outputs)
        )
        if request.kind == native.REQUEST_OUTPUT:
            port = self._gear.outputs[request.index]
            _, shape = self._memory.tensor(outputs, 0, port)
            guest.write(outputs, struct.pack("<q", self.make_output(port, shape)))
        else:
            try:
                self._call(self._functions[request.index], inputs, outputs)
            except InputError as error:
                self.error = error
                return
        request.status = native.OK
        guest.write(address, bytes(request))

    def _call(self, function: Function, inputs: int, outputs: int) -> None:
        memory = self._memory
        arrays = {
            port.name: memory.get(*memory.tensor(inputs, number, port), port.dtype)
            for number, port in enumerate(function.description.inputs)
            if not port.opaque
        }
        for number, array in call_function(function, arrays, self._opaque).items():
            place = outputs + number * _TENSOR.size
            _, shape = _TENSOR.unpack(memory.guest.read(place, _TENSOR.size))
            memory.guest.write(shape, np.array(array.shape, np.int64).tobytes())
            memory.guest.write(place, _TENSOR.pack(memory.put(array), shape))
