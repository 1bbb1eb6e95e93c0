"""Puts independent branches of small tasks on streams of their own, to run side by side.

Streams start together at a fork and meet at its end, and none waits for another in between. So the
only events are one fork and one join for each group, however many edges cross them, and a pool
with fewer threads than streams cannot deadlock.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphkiln.pipeline.build.ordering import Stretch, stretches
from graphkiln.pipeline.codegen.ir.calls import Call
from graphkiln.pipeline.codegen.render.loops import work_of
from graphkiln.pipeline.codegen.schedule.tasks import LoopTask, Task
from graphkiln.pipeline.engines.table import Engines
from graphkiln.pipeline.graph import dims

# Work is counted in floating-point operations of a library kernel: about 80,000 a microsecond.
_LOOP_INSTRUCTION = 5  # What one operation of a generated loop is worth in these.
_TASK_OVERHEAD = 8_000
_SMALL = 4_000_000  # Larger tasks keep every thread busy by themselves.
_FORK_COST = 160_000  # A fork and join, and the other core's first reads of its inputs.
_MOST_FOR_ONE_STREAM = 0.65  # Of a fork's work. Beyond that, splitting each task does as well.


@dataclass
class Fork:
    """Streams that follow one another in the task list, from the task at `start` on."""

    start: int
    lengths: list[int]

    @property
    def span(self) -> range:
        return range(self.start, self.start + sum(self.lengths))


def assign_streams(
    tasks: Sequence[Task], most: int, engines: Engines
) -> tuple[list[Task], list[Fork]]:
    """Return the tasks in a new order, with each one's stream set, and the forks among them."""
    if most == 1:
        return list(tasks), []
    ordered: list[Task] = []
    forks = []
    for stretch in stretches(tasks):
        works = [_small_work(t) if engines.of_task(t).uses_streams else 0 for t in stretch.tasks]
        for streams in _groups(stretch, works, most):
            if len(streams) > 1:
                forks.append(Fork(len(ordered), [len(stream) for stream in streams]))
            for number, stream in enumerate(streams):
                for position in stream:
                    stretch.tasks[position].stream = number
                    ordered.append(stretch.tasks[position])
    return ordered, forks


def _groups(stretch: Stretch, works: Sequence[int], most: int) -> Iterator[list[list[int]]]:
    """Yield forks, and between them single tasks in the order that they had."""
    waiting = [len(needs) for needs in stretch.needs]
    ready = {position for position, count in enumerate(waiting) if count == 0}
    patience = 0
    while ready:
        first = min(ready)
        streams = [[first]]
        heads = [n for n in sorted(ready) if works[n]] if works[first] and patience <= 0 else []
        if len(heads) > 1:
            branches = [_branch(head, stretch, works, waiting) for head in heads]
            streams = _balance(branches, works, most) or streams
            # Trying again at every task of a long branch would take quadratic time.
            patience = len(branches[0]) // 4 if len(streams) == 1 else 0
        patience -= 1
        yield streams
        for position in sorted(n for stream in streams for n in stream):
            ready.remove(position)
            for follower in stretch.followers[position]:
                waiting[follower] -= 1
                if waiting[follower] == 0:
                    ready.add(follower)


def _branch(head: int, stretch: Stretch, works: Sequence[int], waiting: Sequence[int]) -> list[int]:
    """Return a ready task, and the small ones that wait for nothing outside what it leads to."""
    branch, met = [head], dict[int, int]()
    for position in branch:
        for follower in stretch.followers[position]:
            met[follower] = met.get(follower, 0) + 1
            if met[follower] == waiting[follower] and works[follower]:
                branch.append(follower)
    return sorted(branch)


def _balance(branches: list[list[int]], works: Sequence[int], most: int) -> list[list[int]] | None:
    """Deal branches out to streams, longest first, or return None if a fork would not pay."""
    loads: list[tuple[int, list[int]]] = [(0, []) for _ in range(min(most, len(branches)))]
    for work, branch in sorted(((sum(works[n] for n in b), b) for b in branches), reverse=True):
        load, stream = loads[0]
        heapq.heapreplace(loads, (load + work, stream + branch))
    total, longest = sum(load for load, _ in loads), max(load for load, _ in loads)
    if longest > _MOST_FOR_ONE_STREAM * total or total - longest < _FORK_COST:
        return None
    # Threads start on contiguous shares, so heavy and light streams alternate.
    by_load = [stream for _, stream in sorted(loads, reverse=True)]
    return by_load[::2] + by_load[1::2]


def _small_work(task: Task) -> int:
    """Return a task's work, or 0 if it may be too large for a stream."""
    if isinstance(task, LoopTask):
        work = work_of(task) * _LOOP_INSTRUCTION
    elif isinstance(task.step, Call):
        work = task.step.flops + dims.total(r.size for r in task.step.results) * _LOOP_INSTRUCTION
    else:
        return 0
    return dims.typical(work) + _TASK_OVERHEAD if dims.high(work) <= _SMALL else 0
