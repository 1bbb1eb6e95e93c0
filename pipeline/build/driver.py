"""Writes each gear's task list as one C entry point, and all the C as units for clang."""

import struct
from collections.abc import Container, Sequence
from itertools import islice

from graphkiln.pipeline.build.memory import Arena, Block
from graphkiln.pipeline.build.plan import Plan
from graphkiln.pipeline.build.streams import Fork
from graphkiln.pipeline.codegen.ir import calls, control
from graphkiln.pipeline.codegen.ir.trace import Guard
from graphkiln.pipeline.codegen.render.frame import Frame
from graphkiln.pipeline.codegen.schedule.tasks import Buffer, LoopTask, StepTask, Task, step_of
from graphkiln.pipeline.engines.cpu.engine import NativeEngine
from graphkiln.pipeline.engines.cpu.toolchain import UNOPTIMISED
from graphkiln.pipeline.engines.table import Engines
from graphkiln.pipeline.graph import dims
from graphkiln.runtime import description

_BLANK = int.from_bytes(b"(offset)", "little")
_SPARE_BLANKS = 4  # So that even an empty table is like no number in the code.


def is_listed(task: Task) -> bool:
    """Tell whether a task does work, and so appears in the description and the profile."""
    return isinstance(task, LoopTask) or isinstance(task.step, calls.Call | control.RunFramework)


class Driver:
    """`tasks` and `faults` are what the file lists, by the numbers that the C gives them."""

    def __init__(
        self, plan: Plan, engines: Engines, frame: Frame, offered: Container[int] = ()
    ) -> None:
        self.plan, self.name, self.offered = plan, frame.name, offered
        self.tasks: list[description.Task] = []
        self.faults: dict[str, int] = {}
        self._engines, self._frame = engines, frame
        self._slots: dict[control.Cell, str] = {}
        self._slot_count = 0

    def write(self) -> str:
        plan, frame = self.plan, self._frame
        for number, symbol in enumerate(plan.gear.dimensions):
            frame.register(symbol, f"f->dimensions[{number}]")
        waiting = plan.arenas[::-1]
        forks = {time: fork for fork in plan.forks for time in fork.span}
        held: list[str] = []
        for time, task in enumerate(plan.tasks):
            while waiting and waiting[-1].ready < time and not isinstance(step_of(task), Guard):
                self._open_arena(waiting.pop())
            held += self._task(task)
            if (fork := forks.get(time)) is None or time == fork.span[-1]:
                frame.emit(self._fork(fork, held) if fork else "".join(held))
                held = []
        body = frame.define([frame.finish()])
        counts = f"{frame.size_count}, {frame.pointer_count}, {len(frame.cells)}"
        entry = (
            f"KILN_EXPORT kiln_status {self.name}(const kiln_context *context, const char *weights,"
            " const int64_t *dimensions, const void *const *inputs, void *const *outputs) {\n"
            "    kiln_frame frame = {context, weights, dimensions, inputs, outputs};\n"
            f"    return kiln_run(&frame, {body}, {counts});\n}}"
        )
        return "\n".join([*frame.functions, entry])

    def _fork(self, fork: Fork, statements: list[str]) -> str:
        rest, frame = iter(statements), self._frame
        streams = [frame.define([frame.outline(list(islice(rest, n)))]) for n in fork.lengths]
        listed = f"(kiln_stream *[]){{{', '.join(streams)}}}"
        return f"KILN_TRY(kiln_run_streams(f, {listed}, {len(streams)}));"

    def _task(self, task: Task) -> list[str]:
        """Emit what must precede a task, and return its work, which may belong to a stream."""
        for buffer in task.writes:
            if isinstance(buffer.tensor, calls.Output | control.Put):
                self._provide(buffer)
        if not is_listed(task):
            self._bookkeeping(task)
            return []
        engine, number = self._engines.of_task(task), len(self.tasks)
        work, kernel, flops = engine.write(task, self._frame)
        sources = tuple(dict.fromkeys(name for node in task.nodes for name in node.sources))
        owners = [node.engine for node in task.nodes]  # A framework's copies count as its work.
        owner = engine.name if engine.name in owners else owners[0]
        self.tasks.append(description.Task(kernel, owner, sources, task.stream, flops))
        return [f"KILN_TRY(kiln_start_task(f, {number})); {work} kiln_end_task(f, {number});"]

    def _bookkeeping(self, task: Task) -> None:
        assert isinstance(task, StepTask)
        frame = self._frame
        match task.step:
            case Guard(check=(condition, message)):
                frame.emit(f"if ({frame.size(condition)} < 0) return {self._fault(message)};")
            case calls.Bind(symbols=symbols):
                source = frame.pointer(task.operands[0])
                for position, symbol in symbols.items():
                    frame.register(symbol, f"((const int64_t *){source})[{position}]")
            case control.Fetch(cell=cell, symbols=symbols):
                pointer = frame.new_pointer()
                frame.emit(f"f->p[{pointer}] = {frame.cell(cell)}.data;")
                frame.addresses[task.results[0].buffer] = f"f->p[{pointer}]"
                for axis, symbol in symbols.items():
                    frame.register(symbol, f"{frame.cell(cell)}.shape[{axis}]")
            case control.Clear(cells=cells):
                frame.emit(" ".join(f"kiln_clear(&{frame.cell(cell)});" for cell in cells))
            case control.When(condition=condition):
                frame.begin(f"if ({frame.size(condition)} >= 0)")
            case control.Repeat(counter=counter, limit=limit, going=going):
                count = f"f->d[{frame.register(counter, '0')}]"
                flag = f" && *{frame.cell(going)}.data" if going else ""
                frame.begin(f"for (; {count} < {frame.size(limit)}{flag}; {count}++)")
                frame.emit("KILN_TRY(kiln_poll(f));")  # The body may have no task.
            case control.End():
                frame.end()

    def _open_arena(self, arena: Arena) -> None:
        frame, slot = self._frame, self._new_slots(1)
        if arena.is_static:
            base = frame.new_pointer()
            frame.emit(f"KILN_TRY(kiln_allocate(f, {slot}, {frame.size(arena.size)}, {base}));")
            for block in arena.blocks:
                frame.addresses[block.buffer] = f"(f->p[{base}] + {block.offset})"
            return
        registers: dict[Block, tuple[int, int]] = {}
        plan = []
        for block in arena.blocks:
            layout = self._layout(block.buffer)
            below = [registers[rival] for rival in block.rivals if rival in registers]
            size = frame.register(layout, f"kiln_bytes({layout})")
            registers[block] = frame.new_pointer(), size
            plan += [*registers[block], len(below), *(n for pair in below for n in pair)]
            frame.addresses[block.buffer] = f"f->p[{registers[block][0]}]"
        table = f"static const int32_t plan[] = {{{','.join(map(str, plan))}}};"
        frame.emit(f"{{ {table} KILN_TRY(kiln_place(f, {slot}, plan, {len(arena.blocks)})); }}")

    def _provide(self, buffer: Buffer) -> None:
        """Get the memory of an output or a cell, before the first write to it."""
        tensor, frame = buffer.tensor, self._frame
        if buffer in frame.addresses:
            return
        if isinstance(tensor, calls.Output) and dims.static(tensor.shape) is not None:
            frame.addresses[buffer] = f"(char *)f->outputs[{tensor.number}]"
            return
        pointer = frame.new_pointer()
        frame.addresses[buffer] = f"f->p[{pointer}]"
        rest = f"{self._layout(buffer)}, {pointer}"
        if isinstance(tensor, calls.Output):
            ask = f"KILN_TRY(kiln_output(f, {tensor.number}, {rest}));"
            unless_given = f"if (!(f->p[{pointer}] = f->outputs[{tensor.number}])) "
            frame.emit(unless_given + ask if tensor.number in self.offered else ask)
            return
        assert isinstance(tensor, control.Put)
        if tensor.cell not in self._slots:
            self._slots[tensor.cell] = self._new_slots(2)
        rest = f"f, &{frame.cell(tensor.cell)}, {self._slots[tensor.cell]}, {rest}"
        if isinstance(tensor, control.Append):
            fault = self._fault(f"{tensor.node.label}: a scan output changes shape between steps.")
            frame.emit(f"KILN_TRY(kiln_append({rest}, {fault}));")
        else:
            frame.emit(f"KILN_TRY(kiln_put({rest}));")

    def _layout(self, buffer: Buffer) -> str:
        tensor = buffer.tensor
        return f"{buffer.dtype.size}, {tensor.rank}, {self._frame.sizes(tensor.shape)}"

    def _new_slots(self, count: int) -> str:
        self._slot_count += count
        return f"KILN_FIRST_FREE_SLOT + {self._slot_count - count}"

    def _fault(self, message: str) -> int:
        return self.faults.setdefault(message, len(self.faults) + 1)


def write_units(drivers: Sequence[Driver], native: NativeEngine, weight_count: int) -> list[str]:
    """Return units that compile side by side. The drivers' is first."""
    entry_points = [driver.write() for driver in drivers]
    # The driver does little but make calls, and compiles several times faster unoptimised.
    first = [UNOPTIMISED, '#include "driver.h"', '#include "scalar.h"']
    first += [*native.declarations(), _blank_offsets(weight_count), *entry_points]
    return ["\n".join(unit) + "\n" for unit in (first, *native.units())]


def with_offsets(driver: bytes, offsets: Sequence[int]) -> bytes:
    """Fill in the table of the weights' offsets in the driver's object.

    The code is compiled without them, so that clang can work while the weights are merged, and
    its objects serve again when only the weights change.
    """
    blanks = [_BLANK] * _SPARE_BLANKS
    empty, filled = (
        struct.pack(f"<{len(table)}q", *table)
        for table in ([*[_BLANK] * len(offsets), *blanks], [*offsets, *blanks])
    )
    assert driver.count(empty) == 1
    return driver.replace(empty, filled)


def _blank_offsets(count: int) -> str:
    blanks = f"[0 ... {count + _SPARE_BLANKS - 1}] = {_BLANK}"
    return f"__attribute__((used)) static const volatile int64_t weight_offsets[] = {{{blanks}}};"
