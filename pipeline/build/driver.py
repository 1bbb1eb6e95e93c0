"""Writes a gear's task list as C: one entry point that runs the whole model."""

from collections.abc import Hashable, Mapping
from itertools import islice

from graphkiln.pipeline.build.memory import Arena, Block
from graphkiln.pipeline.build.plan import Plan
from graphkiln.pipeline.build.streams import Fork
from graphkiln.pipeline.codegen.ir import calls, control
from graphkiln.pipeline.codegen.ir.tensor import Constant, Tensor
from graphkiln.pipeline.codegen.ir.trace import Guard
from graphkiln.pipeline.codegen.render.expressions import c_float
from graphkiln.pipeline.codegen.render.frame import Code
from graphkiln.pipeline.codegen.render.loops import render_loop
from graphkiln.pipeline.codegen.schedule.tasks import (
    Buffer,
    LoopTask,
    Place,
    StepTask,
    Task,
    step_of,
)
from graphkiln.pipeline.graph import dims


def is_listed(task: Task) -> bool:
    """Tell whether a task does work, and so appears in the description and the profile."""
    return isinstance(task, LoopTask) or isinstance(task.step, calls.Call | control.RunFramework)


class Driver:
    """`weights` numbers the constants. `loops` and `kernels` collect what all gears call."""

    def __init__(
        self, name: str, weights: Mapping[Hashable, int], loops: dict[str, str], kernels: set[str]
    ) -> None:
        self.faults: dict[str, int] = {}
        self._code = Code(name)
        self._weights, self._loops, self._kernels = weights, loops, kernels
        self._addresses: dict[Buffer, str] = {}
        self._cells: dict[control.Cell | control.Borrowed, int] = {}
        self._slots: dict[control.Cell, str] = {}
        self._slot_count = self._listed = 0

    def write(self, plan: Plan) -> str:
        code = self._code
        for number, symbol in enumerate(plan.gear.dimensions):
            code.register(symbol, f"f->dimensions[{number}]")
        waiting = plan.arenas[::-1]
        forks = {time: fork for fork in plan.forks for time in fork.span}
        held: list[str] = []
        for time, task in enumerate(plan.tasks):
            while waiting and waiting[-1].ready < time and not isinstance(step_of(task), Guard):
                self._open_arena(waiting.pop())
            held += self._task(task)
            if (fork := forks.get(time)) is None or time == fork.span[-1]:
                code.emit(self._fork(fork, held) if fork else "".join(held))
                held = []
        body = code.define([code.finish()])
        counts = f"{code.size_count}, {code.pointer_count}, {len(self._cells)}"
        entry = (
            f"KILN_EXPORT kiln_status {code.name}(const kiln_context *context, const char *weights,"
            " const int64_t *dimensions, const void *const *inputs, void *const *outputs) {\n"
            "    kiln_frame frame = {context, weights, dimensions, inputs, outputs};\n"
            f"    return kiln_run(&frame, {body}, {counts});\n}}"
        )
        return "\n".join([*code.functions, entry])

    def _fork(self, fork: Fork, statements: list[str]) -> str:
        rest, code = iter(statements), self._code
        streams = [code.define([code.outline(list(islice(rest, n)))]) for n in fork.lengths]
        listed = f"(kiln_stream *[]){{{', '.join(streams)}}}"
        return f"KILN_TRY(kiln_run_streams(f, {listed}, {len(streams)}));"

    def _task(self, task: Task) -> list[str]:
        """Emit what must precede a task, and return its work, which may belong to a stream."""
        for buffer in task.writes:
            if isinstance(buffer.tensor, calls.Output | control.Put):
                self._provide(buffer)
        if isinstance(task, LoopTask):
            work = self._loop(task)
        elif isinstance(task.step, calls.Call):
            work = self._call(task.step, task)
        elif isinstance(task.step, control.RunFramework):
            work = self._framework(task.step, task)
        else:
            self._bookkeeping(task)
            return []
        number, self._listed = self._listed, self._listed + 1
        return [f"KILN_TRY(kiln_start_task(f, {number})); {work} kiln_end_task(f, {number});"]

    def _bookkeeping(self, task: StepTask) -> None:
        code = self._code
        match task.step:
            case Guard(check=(condition, message)):
                code.emit(f"if ({code.size(condition)} < 0) return {self._fault(message)};")
            case calls.Bind(symbols=symbols):
                source = self._pointer(task.operands[0])
                for position, symbol in symbols.items():
                    code.register(symbol, f"((const int64_t *){source})[{position}]")
            case control.Fetch(cell=cell, symbols=symbols):
                pointer = code.new_pointer()
                code.emit(f"f->p[{pointer}] = {self._cell(cell)}.data;")
                self._addresses[task.results[0].buffer] = f"f->p[{pointer}]"
                for axis, symbol in symbols.items():
                    code.register(symbol, f"{self._cell(cell)}.shape[{axis}]")
            case control.Clear(cells=cells):
                code.emit(" ".join(f"kiln_clear(&{self._cell(cell)});" for cell in cells))
            case control.When(condition=condition):
                code.begin(f"if ({code.size(condition)} >= 0)")
            case control.Repeat(counter=counter, limit=limit, going=going):
                count = f"f->d[{code.register(counter, '0')}]"
                flag = f" && *{self._cell(going)}.data" if going else ""
                code.begin(f"for (; {count} < {code.size(limit)}{flag}; {count}++)")
                code.emit("KILN_TRY(kiln_poll(f));")  # The body may have no task.
            case control.End():
                code.end()

    def _loop(self, task: LoopTask) -> str:
        code, function = self._code, render_loop(task)
        name = self._loops.setdefault(function.text, f"loop_{len(self._loops)}")
        pointers = ", ".join(self._address(buffer) for buffer in function.buffers)
        sizes = [code.sizes(function.sizes), code.size(function.count), code.size(function.work)]
        return f"kiln_run_loop(f, {name}, (void *[]){{{pointers}}}, {', '.join(sizes)});"

    def _call(self, call: calls.Call, task: StepTask) -> str:
        fields = {name: self._field(value) for name, value in call.fields.items()}
        tensors: list[calls.Operand | calls.Result] = [*call.operands, *call.results]
        for tensor, place in zip(tensors, [*task.operands, *task.results], strict=True):
            fields[tensor.name] = f"(void *){self._pointer(place)}"
            for name, stride in zip(tensor.strides, place.strides, strict=True):
                if name is not None:
                    fields[name] = self._code.size(stride)
        self._kernels.add(call.kernel)
        members = ", ".join(f".{name} = {value}" for name, value in fields.items())
        arguments = f"&(kiln_{call.kernel}_arguments){{{members}}}"
        return f"KILN_TRY(kiln_{call.kernel}(f->context, {arguments}));"

    def _field(self, value: calls.Field) -> str:
        if isinstance(value, calls.CName):
            return value.text
        return c_float(value) if isinstance(value, float) else self._code.size(value)

    def _framework(self, step: control.RunFramework, task: StepTask) -> str:
        inputs = ["{0}"] * max(step.input_count, 1)
        for operand, place in zip(step.operands, task.operands, strict=True):
            shape = self._code.sizes(operand.view.shape)
            inputs[int(operand.name)] = f"{{{self._pointer(place)}, {shape}}}"
        cells = [cell and self._cell(cell) for cell in step.cells]
        outputs = ", ".join(f"{{0, {cell}.shape}}" if cell else "{0}" for cell in cells)
        keep = "".join(f" {cell}.data = results[{n}].data;" for n, cell in enumerate(cells) if cell)
        return (
            f"{{ kiln_tensor given[] = {{{', '.join(inputs)}}}, results[] = {{{outputs}}};"
            f" KILN_TRY(f->context->services->framework(f->context, {step.function}, given,"
            f" results));{keep} }}"
        )

    def _open_arena(self, arena: Arena) -> None:
        code, slot = self._code, self._new_slots(1)
        if arena.is_static:
            base = code.new_pointer()
            code.emit(f"KILN_TRY(kiln_allocate(f, {slot}, {code.size(arena.size)}, {base}));")
            for block in arena.blocks:
                self._addresses[block.buffer] = f"(f->p[{base}] + {block.offset})"
            return
        registers: dict[Block, tuple[int, int]] = {}
        plan = []
        for block in arena.blocks:
            layout = self._layout(block.buffer.tensor)
            below = [registers[rival] for rival in block.rivals if rival in registers]
            registers[block] = (code.new_pointer(), code.register(layout, f"kiln_bytes({layout})"))
            plan += [*registers[block], len(below), *(n for pair in below for n in pair)]
            self._addresses[block.buffer] = f"f->p[{registers[block][0]}]"
        table = f"static const int32_t plan[] = {{{','.join(map(str, plan))}}};"
        code.emit(f"{{ {table} KILN_TRY(kiln_place(f, {slot}, plan, {len(arena.blocks)})); }}")

    def _provide(self, buffer: Buffer) -> None:
        """Get the memory of an output or a cell, before the first write to it."""
        tensor, code = buffer.tensor, self._code
        if buffer in self._addresses:
            return
        if isinstance(tensor, calls.Output) and dims.static(tensor.shape) is not None:
            self._addresses[buffer] = f"(char *)f->outputs[{tensor.number}]"
            return
        pointer = code.new_pointer()
        self._addresses[buffer] = f"f->p[{pointer}]"
        rest = f"{self._layout(tensor)}, {pointer}"
        if isinstance(tensor, calls.Output):
            code.emit(f"KILN_TRY(kiln_output(f, {tensor.number}, {rest}));")
            return
        assert isinstance(tensor, control.Put)
        if tensor.cell not in self._slots:
            self._slots[tensor.cell] = self._new_slots(2)
        rest = f"f, &{self._cell(tensor.cell)}, {self._slots[tensor.cell]}, {rest}"
        if isinstance(tensor, control.Append):
            fault = self._fault(f"{tensor.node.label}: a scan output changes shape between steps.")
            code.emit(f"KILN_TRY(kiln_append({rest}, {fault}));")
        else:
            code.emit(f"KILN_TRY(kiln_put({rest}));")

    def _layout(self, tensor: Tensor) -> str:
        return f"{tensor.dtype.size}, {tensor.rank}, {self._code.sizes(tensor.shape)}"

    def _address(self, buffer: Buffer) -> str:
        tensor = buffer.tensor
        if isinstance(tensor, Constant):
            return f"(char *)(f->weights + weight_offsets[{self._weights[tensor]}])"
        if isinstance(tensor, calls.Input):
            return f"(char *)f->inputs[{tensor.number}]"
        return self._addresses[buffer.home]

    def _pointer(self, place: Place) -> str:
        offset = place.offset * place.buffer.tensor.dtype.size
        return f"({self._address(place.buffer)} + {self._code.size(offset)})"

    def _cell(self, cell: control.Cell | control.Borrowed) -> str:
        return f"f->cells[{self._cells.setdefault(cell, len(self._cells))}]"

    def _new_slots(self, count: int) -> str:
        self._slot_count += count
        return f"KILN_FIRST_FREE_SLOT + {self._slot_count - count}"

    def _fault(self, message: str) -> int:
        return self.faults.setdefault(message, len(self.faults) + 1)
