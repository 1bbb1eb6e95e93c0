"""How long each buffer of the workspace lives, and which can be overwritten in place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphkiln.pipeline.codegen.ir.calls import Call, Input, Output, Result
from graphkiln.pipeline.codegen.ir.control import Begin, End, Fetch, Put, Repeat
from graphkiln.pipeline.codegen.ir.tensor import Constant, Map
from graphkiln.pipeline.codegen.schedule.tasks import Buffer, LoopTask, StepTask, Task, step_of


@dataclass
class Lifetime:
    """The first and the last task during which a buffer's content matters."""

    first: int
    last: int


def in_workspace(buffer: Buffer) -> bool:
    tensor = buffer.tensor
    fetched = isinstance(tensor, Result) and isinstance(tensor.maker, Fetch)
    return not (fetched or isinstance(tensor, Constant | Input | Output | Put))


def find_lifetimes(tasks: Sequence[Task], forks: Sequence[range]) -> dict[Buffer, Lifetime]:
    """The tasks of a fork may run in any order, so what one uses is live during them all."""
    spans = {time: span for span in forks for time in span}
    lifetimes: dict[Buffer, Lifetime] = {}
    opened: list[tuple[int, Begin, set[Buffer]]] = []
    for time, task in enumerate(tasks):
        step = step_of(task)
        used = [buffer for buffer in (*task.reads, *task.writes) if in_workspace(buffer)]
        if isinstance(step, Begin):
            opened.append((time, step, set()))
        elif isinstance(step, End):
            # What a loop reads from outside must last through all its iterations.
            start, begin, inside = opened.pop()
            if opened:
                opened[-1][2].update(inside)
            used = [b for b in inside if isinstance(begin, Repeat) and lifetimes[b].first < start]
        span = spans.get(time, (time,))
        for buffer in used:
            lifetimes.setdefault(buffer, Lifetime(span[0], time)).last = span[-1]
        if opened:
            opened[-1][2].update(used)
    return lifetimes


def overwrite_in_place(tasks: Sequence[Task], lifetimes: dict[Buffer, Lifetime]) -> None:
    """Let results take the memory of operands that die in making them, and join their lifetimes."""
    for buffer in lifetimes:
        buffer.reuses = None
    for time, task in enumerate(tasks):
        for new, old in _loop_pairs(task) if isinstance(task, LoopTask) else _call_pairs(task):
            alike = new.dtype is old.dtype and new.tensor.size == old.tensor.size
            planned = new in lifetimes and old.home in lifetimes and new is not old.home
            if alike and planned and lifetimes[new].first == time == lifetimes[old.home].last:
                new.reuses = old.home
                lifetimes[old.home].last = lifetimes.pop(new).last


def _loop_pairs(task: LoopTask) -> Iterator[tuple[Buffer, Buffer]]:
    if isinstance(task.buffer.tensor, Map) and not (task.ordered or task.reduced):
        loads = task.loads
        for buffer in dict.fromkeys(load.buffer for load in loads):
            if all(load.address == task.address for load in loads if load.buffer is buffer):
                yield task.buffer, buffer


def _call_pairs(task: StepTask) -> Iterator[tuple[Buffer, Buffer]]:
    if isinstance(call := task.step, Call):
        operands = {o.name: place for o, place in zip(call.operands, task.operands, strict=True)}
        for result, new in zip(call.results, task.results, strict=True):
            old = operands.get(result.overwrites)
            same = old is not None and (old.offset, old.strides) == (new.offset, new.strides)
            if old and same and new.buffer.tensor is result and task.reads.count(old.buffer) == 1:
                yield new.buffer, old.buffer
