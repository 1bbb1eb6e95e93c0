"""Stores float32 tensors in bfloat16, between the kernels that compute in it.

Addresses count elements, so this changes nothing of a schedule but the types of its buffers. Loops
go on computing in float32, and convert as they load and store.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum, auto
from typing import Any

from graphkiln.pipeline.codegen.ir.calls import Call, Copy, Result
from graphkiln.pipeline.codegen.ir.scalars import Apply, Literal, Reduce
from graphkiln.pipeline.codegen.ir.tensor import Assembly, Map, Reduction
from graphkiln.pipeline.codegen.schedule.tasks import Buffer, Load, LoopTask, Task
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import BFLOAT16, FLOAT32
from graphkiln.pipeline.graph.terms import Term, walk

# A smaller tensor stays in the second-level cache anyway, so a further rounding would buy nothing.
_LEAST_ELEMENTS_TO_ROUND = 1 << 17
_PICKING = ("where", "maximum", "minimum")  # Rounding before them is like rounding after.


class _Reading(IntEnum):
    ROUNDS = auto()  # It gets the same result from the narrow tensor.
    TOLERATES = auto()  # It adds an error like its own.
    NEEDS_FLOAT32 = auto()


def narrow_buffers(tasks: Sequence[Task]) -> list[Task]:
    """Narrow a buffer if that changes no result, or if it is large and already as inexact."""
    if not any(_has_narrow_flags(task) for task in tasks):
        return list(tasks)
    readers: dict[Buffer, list[Task]] = defaultdict(list)
    writers: dict[Buffer, list[Task]] = {}
    for task in tasks:
        for buffer in task.reads:
            readers[buffer].append(task)
        for buffer in task.writes:
            writers[buffer] = [*writers.pop(buffer, []), task]  # In the order of last writes.
    for buffer in reversed(writers):  # What a loop needs depends on what becomes of its result.
        if _is_plain(buffer) and all(_can_write(task, buffer) for task in writers[buffer]):
            readings = {how for task in readers[buffer] for how in _readings(task, buffer)}
            if readings == {_Reading.ROUNDS} or _may_round(buffer, readings, writers[buffer]):
                buffer.is_narrow = True
    return [_converting(task) if isinstance(task, LoopTask) else task for task in tasks]


def _has_narrow_flags(task: Task) -> bool:
    call = None if isinstance(task, LoopTask) else task.step
    return isinstance(call, Call) and any(operand.narrow_flag for operand in call.operands)


def _is_plain(buffer: Buffer) -> bool:
    """Tell whether only loops and kernels see it, and not the caller, a framework or a cell."""
    tensor = buffer.tensor
    made = isinstance(tensor, Map | Reduction | Assembly | Result) and not isinstance(tensor, Copy)
    return made and tensor.dtype is FLOAT32 and not buffer.rewritten


def _can_write(task: Task, buffer: Buffer) -> bool:
    if isinstance(task, LoopTask):
        return not task.ordered
    if not isinstance(task.step, Call):
        return False
    results = zip(task.step.results, task.results, strict=True)
    return all(result.narrow_flag for result, place in results if place.buffer is buffer)


def _readings(task: Task, buffer: Buffer) -> Iterator[_Reading]:
    if isinstance(task, LoopTask):
        yield _loop_reading(task, buffer)
    elif not isinstance(task.step, Call):
        yield _Reading.NEEDS_FLOAT32
    else:
        for operand, place in zip(task.step.operands, task.operands, strict=True):
            if place.buffer is buffer and not operand.narrow_flag:
                yield _Reading.NEEDS_FLOAT32
            elif place.buffer is buffer:
                yield _Reading.ROUNDS if operand.rounds else _Reading.TOLERATES


def _loop_reading(task: LoopTask, buffer: Buffer) -> _Reading:
    """Judge by the steps that lead from a buffer's elements to a loop's result."""
    if task.ordered or not (task.buffer.is_narrow or task.reduced):
        return _Reading.NEEDS_FLOAT32
    affected: set[Term] = set()
    for term in walk([task.value, task.address], stop=lambda term: not term.loads):
        is_source = isinstance(term, Load) and term.buffer is buffer
        if is_source or not affected.isdisjoint(term.children):
            affected.add(term)
    steps = (t for t in affected if not (isinstance(t, Load) and t.address not in affected))
    # A reduction along columns is a pooling, whose sum averages the roundings out.
    picks = task.buffer.is_narrow and task.combine in (None, *_PICKING)
    return max([_Reading.ROUNDS if picks else _Reading.TOLERATES, *map(_step_reading, steps)])


def _step_reading(step: Term) -> _Reading:
    """Sums, as in a normalisation, and what can magnify an error, such as exp, need float32."""
    if isinstance(step, Apply | Reduce) and step.op in _PICKING:
        return _Reading.ROUNDS
    if isinstance(step, Apply) and step.op in ("less", "less_equal"):  # As in a leaky ReLU.
        is_sign = any(isinstance(x, Literal) and not x.array for x in step.operands)
        return _Reading.TOLERATES if is_sign else _Reading.NEEDS_FLOAT32
    is_linear = isinstance(step, Apply) and step.op in ("add", "multiply")
    return _Reading.TOLERATES if is_linear else _Reading.NEEDS_FLOAT32


def _may_round(buffer: Buffer, readings: set[_Reading], writers: Sequence[Task]) -> bool:
    inexact = _Reading.ROUNDS in readings or not any(isinstance(t, LoopTask) for t in writers)
    large = dims.typical_size(buffer.tensor.shape) >= _LEAST_ELEMENTS_TO_ROUND
    return inexact and large and _Reading.NEEDS_FLOAT32 not in readings


def _converting(task: LoopTask) -> LoopTask:
    if not any(buffer.is_narrow for buffer in (*task.reads, task.buffer)):
        return task
    done: dict[Term, Any] = {}

    def converted(term: Any) -> Any:
        return done.get(term, term) if isinstance(term, Term) else term

    for term in walk([task.value, task.address], stop=lambda term: not term.loads):
        if isinstance(term, Load) and term.buffer.is_narrow:
            done[term] = Load(BFLOAT16, term.buffer, converted(term.address)).cast(FLOAT32)
        elif term.loads:
            done[term] = term.rebuild(converted)
    return replace(task, value=converted(task.value), address=converted(task.address))
