"""Where a run's time goes, task by task."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.runtime.description import Gear, Task
from graphkiln.runtime.model import Model, time_tasks

_MOST_RUNS = 200


@dataclass(frozen=True)
class TaskTime:
    number: int
    task: Task
    seconds: float  # The median over runs, of all its executions in one run.
    executions: int  # In a typical run. Inside a loop, there are many.

    @property
    def flops(self) -> int:
        return self.task.flops * self.executions


@dataclass(frozen=True)
class GroupTime:
    """Of the tasks of one kernel, or of one layer."""

    tasks: Sequence[TaskTime]
    op_of: Mapping[str, str]  # By source node.

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.tasks)

    @property
    def flops(self) -> int:
        return sum(each.flops for each in self.tasks)

    @property
    def kernels(self) -> list[str]:
        return [*dict.fromkeys(each.task.kernel for each in self.tasks)]

    @property
    def sources(self) -> list[str]:
        return [*dict.fromkeys(name for each in self.tasks for name in each.task.sources)]

    @property
    def ops(self) -> list[str]:
        return [*dict.fromkeys(self.op_of[name] for name in self.sources if name in self.op_of)]


@dataclass(frozen=True)
class Profile:
    gear: Gear
    tasks: Sequence[TaskTime]  # Those that ran, in order.
    timeline: Mapping[int, tuple[int, int]]  # Of one typical run: nanoseconds by task number.

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.tasks)

    def slowest_tasks(self) -> list[TaskTime]:
        return sorted(self.tasks, key=lambda each: -each.seconds)

    def slowest_kernels(self) -> list[GroupTime]:
        return self._slowest_groups(lambda task: task.kernel)

    def slowest_layers(self) -> list[GroupTime]:
        """A layer is a source node, with those fused with it. An LSTM, say, has several tasks."""
        return self._slowest_groups(lambda task: task.sources)

    def _slowest_groups(self, key: Callable[[Task], Hashable]) -> list[GroupTime]:
        groups: dict[Hashable, list[TaskTime]] = {}
        for each in self.tasks:
            groups.setdefault(key(each.task), []).append(each)
        op_of = {placed.node: placed.op for placed in self.gear.placements}
        totals = [GroupTime(group, op_of) for group in groups.values()]
        return sorted(totals, key=lambda each: -each.seconds)

    def trace(self) -> dict[str, Any]:
        """Return the timeline as trace events, which Perfetto opens, with a track per stream."""
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "tid": n + 1, "args": {"name": f"stream {n}"}}
            for n in sorted({each.task.stream for each in self.tasks})
        ]
        for each in self.tasks:
            task, (start, end) = each.task, self.timeline[each.number]
            details = {"kernel": task.kernel, "sources": list(task.sources), "flops": each.flops}
            details["executions"] = each.executions
            events.append(
                {"ph": "X", "name": task_label(task), "cat": task.engine, "tid": task.stream + 1}
                | {"ts": start / 1e3, "dur": (end - start) / 1e3, "args": details}
            )
        return {"traceEvents": [event | {"pid": 1} for event in events]}


def profile_model(model: Model, inputs: Mapping[str, Any], seconds: float = 1.0) -> Profile:
    gear, _ = time_tasks(model, inputs)  # The first run pays for page faults.
    deadline = time.perf_counter() + seconds
    runs = [time_tasks(model, inputs)[1] for _ in range(3)]
    while len(runs) < _MOST_RUNS and time.perf_counter() < deadline:
        runs.append(time_tasks(model, inputs)[1])

    durations = np.array(runs)[:, :, 1]
    medians = np.median(durations, axis=0) / 1e9
    typical = runs[np.argsort(durations.sum(axis=1))[len(runs) // 2]].tolist()
    tasks = [
        TaskTime(number, gear.tasks[number], float(medians[number]), executions)
        for number, (_, _, executions) in enumerate(typical)
        if executions
    ]
    return Profile(gear, tasks, _lay_out(tasks, typical))


def _lay_out(
    tasks: Sequence[TaskTime], tallies: Sequence[Sequence[int]]
) -> dict[int, tuple[int, int]]:
    """Give each task one span. Those of a loop's body take turns, but are shown end to end."""
    origin = min((tallies[each.number][0] for each in tasks), default=0)
    spans, ends = {}, dict[int, int]()
    for each in tasks:
        first_start, nanoseconds, _ = tallies[each.number]
        start = max(first_start - origin, ends.get(each.task.stream, 0))
        ends[each.task.stream] = start + nanoseconds
        spans[each.number] = start, start + nanoseconds
    return spans


def task_label(task: Task) -> str:
    if not task.sources:
        return task.kernel
    return task.sources[0] + (f" +{len(task.sources) - 1}" if task.sources[1:] else "")


def gigaflops(flops: int, seconds: float) -> float | None:
    return flops / seconds / 1e9 if flops and seconds else None
