"""The native engine: library kernels and generated vector loops, on the pool's threads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from graphkiln.pipeline.codegen.ir import calls
from graphkiln.pipeline.codegen.render.expressions import c_float
from graphkiln.pipeline.codegen.render.frame import Frame
from graphkiln.pipeline.codegen.render.loops import render_loop
from graphkiln.pipeline.codegen.schedule.tasks import LoopTask, Task
from graphkiln.pipeline.engines.cpu.choice import Solver
from graphkiln.pipeline.engines.cpu.chooser import Chooser
from graphkiln.pipeline.engines.cpu.equalities import feeding_equalities
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.engines.cpu.rules import RULES
from graphkiln.pipeline.engines.cpu.targets import Target, find_target
from graphkiln.pipeline.engines.engine import Engine, Work, loop_label
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.model import Graph, Node
from graphkiln.runtime.description import NATIVE

_LOOPS_PER_UNIT = 24  # Starting clang costs about as much as compiling two loops.


@dataclass(eq=False)
class NativeEngine(Engine):
    name, rules = NATIVE, RULES
    compiles_subgraphs = uses_streams = True

    _loops: dict[str, str] = field(default_factory=dict)  # Their names, by text.
    _kernels: set[str] = field(default_factory=set)

    @cached_property
    def target(self) -> Target:
        """The one asked for, until the build has seen what the model needs of it."""
        return find_target(self.options.target)

    def limitation(self, node: Node) -> str | None:
        return node.unsupported or None

    def solvers(self, graph: Graph, chooser: Chooser) -> Callable[[Node], Solver]:
        """Return what gives each of a graph's nodes the solver of its problems."""
        solver = Solver(Settings(self.target, self.options), chooser)
        sensitive, plain = feeding_equalities(graph), solver.with_plain_arithmetic()
        return lambda node: plain if node in sensitive else solver

    def write(self, task: Task, frame: Frame) -> Work:
        if isinstance(task, LoopTask):
            function = render_loop(task)
            name = self._loops.setdefault(function.text, f"loop_{len(self._loops)}")
            arguments = [frame.addresses_of(function.buffers), frame.sizes(function.sizes)]
            arguments += map(frame.size, (function.count, function.work))
            return Work(f"kiln_run_loop(f, {name}, {', '.join(arguments)});", loop_label(task))
        call = task.step
        assert isinstance(call, calls.Call)
        fields = {name: _c_field(value, frame) for name, value in call.fields.items()}
        tensors: list[calls.Operand | calls.Result] = [*call.operands, *call.results]
        for tensor, place in zip(tensors, [*task.operands, *task.results], strict=True):
            fields[tensor.name] = f"(void *){frame.pointer(place)}"
            if place.buffer.is_narrow:
                fields[tensor.narrow_flag] = "1"
            for member, stride in zip(tensor.strides, place.strides, strict=True):
                if member is not None:
                    fields[member] = frame.size(stride)
        self._kernels.add(call.kernel)
        members = ", ".join(f".{name} = {value}" for name, value in fields.items())
        struct = f"&(kiln_{call.kernel}_arguments){{{members}}}"
        flops = (dims.static([call.flops]) or [0])[0]
        return Work(f"KILN_TRY(kiln_{call.kernel}(f->context, {struct}));", call.kernel, flops)

    def declarations(self) -> list[str]:
        """Return the C that the statements written so far need ahead of them."""
        headers = [f'#include "{name}.h"' for name in sorted(self._kernels)]
        return [*headers, *(f"kiln_loop {name};" for name in self._loops.values())]

    def units(self) -> list[list[str]]:
        """Return the loops' C, in units that compile side by side."""
        texts = [text.replace("NAME", name) for text, name in self._loops.items()]
        starts = range(0, len(texts), _LOOPS_PER_UNIT)
        return [['#include "scalar.h"', *texts[n : n + _LOOPS_PER_UNIT]] for n in starts]


def _c_field(value: calls.Field, frame: Frame) -> str:
    if isinstance(value, calls.CName):
        return value.text
    return c_float(value) if isinstance(value, float) else frame.size(value)
