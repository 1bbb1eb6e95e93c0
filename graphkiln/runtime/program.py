"""A model in memory: its weights, its native code and its workspaces."""

import copy
import ctypes
import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from . import native, signature
from .arrays import Array, address, find_dtype
from .codings import Coder, native_gear
from .container import Container, Kind
from .cpu import usable_cores
from .description import Description, Gear, Port
from .errors import InputError
from .frameworks import open_functions
from .resident import ResidentWeights
from .workspace import Run, Workspace

_MAX_REMEMBERED_SHAPES = 4096
_TOO_MANY_ELEMENTS = 1 << 44  # No machine has the memory.

_Taken = tuple[list[Any], tuple[signature.Shape, ...]]  # The inputs, and their shapes.


class Call:
    """All that follows from one set of input shapes, worked out once."""

    def __init__(self, number: int, gear: Gear, entry: Any, dimensions: Sequence[int]) -> None:
        self.number = number
        self.gear = gear
        self.entry = entry
        self.dimensions = (ctypes.c_int64 * len(dimensions))(*dimensions)
        sizes = {free.name: size for free, size in zip(gear.dimensions, dimensions, strict=True)}
        self.known_outputs: list[tuple[int, str, Any, np.dtype[Any]]] = [
            (index, port.name, _evaluate(port, sizes), find_dtype(port.dtype))
            for index, port in enumerate(gear.outputs)
            if port.offered or has_constant_shape(port)
        ]
        if any(math.prod(shape) >= _TOO_MANY_ELEMENTS for _, _, shape, _ in self.known_outputs):
            raise explain_status(native.OUT_OF_MEMORY, gear)
        self.all_known = len(self.known_outputs) == len(gear.outputs)


def _evaluate(port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else sizes[size] for size in port.shape or ())


def has_constant_shape(port: Port) -> bool:
    """Return whether the caller provides this output, or else the code asks for it."""
    return not port.opaque and all(isinstance(size, int) for size in port.shape or ())


class Program:
    """Frees all that it holds with its last reference, so never under a run in progress."""

    def __init__(
        self, container: Container, weights: ResidentWeights, description: Description, threads: int
    ) -> None:
        resources = ExitStack()
        weakref.finalize(self, resources.close).atexit = False  # Daemon threads may be running.
        self._declared = first = description.gears[0]
        self._gears = [native_gear(gear) for gear in description.gears]
        self._coders = [Coder(gear) for gear in description.gears]
        self._accept = self._coders[0].accept
        self._ports = first.inputs
        self._dtypes = [(p, None if p.opaque else find_dtype(p.dtype)) for p in self._ports]
        self._calls: dict[tuple[signature.Shape, ...], Call] = {}
        self._runs = itertools.count()

        code = container.read(Kind.CODE)
        functions = container.read(Kind.FUNCTIONS)
        self._functions = open_functions(description.functions, functions, threads)
        self._weights = weights
        self._weights_pointer = ctypes.c_void_p(weights.address)
        self._library = native.load_library(code)
        resources.callback(native.unload_library, self._library)
        services = native.shared_services(self._library, code)
        ports = len(self._ports), len(self._gears[0].outputs)
        self._open_workspace = partial(Workspace, services, threads, usable_cores(), *ports)
        self._idle: list[Workspace] = []
        resources.callback(_close_all, self._idle)

    def prepare(self, inputs: Mapping[str, Any]) -> tuple[Call, list[Any]]:
        """Check the inputs. Return how to call the code, and a value or None for each port."""
        values, shapes = self._take_as_given(inputs) or self._take_anything(inputs)
        return self._calls.get(shapes) or self._plan_call(shapes), values

    def run(
        self,
        call: Call,
        values: Sequence[Any],
        out: Mapping[str, Array] | None = None,
        tallies: Array | None = None,
        poll: Callable[[], None] | None = None,
    ) -> dict[str, Any]:
        if out is not None:
            out = signature.with_full_names(out, call.gear.outputs)
            signature.check_buffers(out, self._declared.outputs, values)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._open_workspace()
        try:
            workspace.begin_run(next(self._runs), poll)
            if tallies is None:
                return self._run_in(workspace, call, values, out)
            with workspace.timing(tallies):
                return self._run_in(workspace, call, values, out)
        finally:
            workspace.run = workspace.error = None
            self._idle.append(workspace)

    def _run_in(
        self,
        workspace: Workspace,
        call: Call,
        values: Sequence[Any],
        out: Mapping[str, Array] | None,
    ) -> dict[str, Any]:
        inputs, outputs = workspace.inputs, workspace.outputs
        opaque = {}
        for index, value in enumerate(values):
            port = call.gear.inputs[index]
            if port.opaque:
                opaque[port.name] = value
            elif value is not None:
                inputs[index] = address(value)
            elif port.default:
                inputs[index] = self._weights.address + port.default.offset

        results = {}
        for index, name, shape, dtype in call.known_outputs:
            if out and name in out:
                results[name] = signature.check_buffer_shape(name, out[name], shape)
            elif name not in results:
                results[name] = np.empty(shape, dtype)
            outputs[index] = address(results[name])
        if self._functions or not call.all_known:
            workspace.run = Run(call.gear.outputs, self._functions, out or {}, dict(opaque))

        status = call.entry(
            workspace.context, self._weights_pointer, call.dimensions, inputs, outputs
        )
        if status or workspace.error:
            raise workspace.error or explain_status(status, call.gear)
        if not call.all_known:
            assert workspace.run is not None
            results = _gather_outputs(call.gear.outputs, results, workspace.run, opaque)
        return self._coders[call.number].decode(results)

    def _take_as_given(self, inputs: Mapping[str, Any]) -> _Taken | None:
        """The quick way, for a dict of just the right arrays."""
        if type(inputs) is not dict or len(inputs) != len(self._dtypes):
            return None
        values, shapes = [], []
        for port, dtype in self._dtypes:
            if type(value := inputs.get(port.name)) is not np.ndarray:
                return None
            if port.coding:
                value = self._accept(port, value)
            elif value.dtype is not dtype or not value.flags.carray:
                return None
            values.append(value)
            shapes.append(value.shape)
        return values, tuple(shapes)

    def _take_anything(self, inputs: Mapping[str, Any]) -> _Taken:
        inputs = signature.with_full_names(inputs, self._ports)
        signature.check_names(inputs, self._ports)
        values = [self._accept(port, inputs.get(port.name)) for port in self._ports]
        return values, tuple(getattr(value, "shape", None) for value in values)

    def _plan_call(self, shapes: tuple[signature.Shape, ...]) -> Call:
        number, dimensions = signature.choose_gear(self._gears, shapes)
        gear = self._gears[number]
        if len(self._calls) >= _MAX_REMEMBERED_SHAPES:
            self._calls.clear()
        call = Call(number, gear, getattr(self._library, gear.entry), dimensions)
        return self._calls.setdefault(shapes, call)


def _gather_outputs(
    ports: Sequence[Port], constant: Mapping[str, Array], run: Run, given: Mapping[str, Any]
) -> dict[str, Any]:
    results = {}
    for index, port in enumerate(ports):
        if port.name in constant:
            results[port.name] = constant[port.name]
        elif not port.opaque:
            results[port.name] = run.outputs[index]
        elif port.name in given:
            results[port.name] = copy.deepcopy(given[port.name])
        else:
            results[port.name] = run.opaque[port.name]
    return results


def explain_status(status: int, gear: Gear) -> InputError:
    if status == native.OUT_OF_MEMORY:
        return InputError(
            "There is not enough memory to run the model on these inputs.",
            hint="Use smaller inputs or fewer concurrent runs, or give the process more memory.",
        )
    return InputError(
        gear.faults[status - 1],
        hint="Check the inputs' shapes and values against what the source model expects.",
    )


def _close_all(workspaces: list[Workspace]) -> None:
    while workspaces:
        workspaces.pop().close()
