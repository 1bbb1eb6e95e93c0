"""Which tasks must wait for which, and the orders in which they can run."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from graphkiln.pipeline.codegen.ir.calls import Call
from graphkiln.pipeline.codegen.schedule.tasks import Buffer, LoopTask, Task


@dataclass
class Stretch:
    """Tasks with no check, branch or framework call among them, which may change places."""

    tasks: list[Task]
    needs: list[list[int]]  # For each task, those that it waits for, by position.
    followers: list[list[int]]


def stretches(tasks: Sequence[Task]) -> Iterator[Stretch]:
    """Cut a task list up. A task that may not move is a stretch of its own."""
    for movable, run in groupby(tasks, key=_is_movable):
        members = list(run)
        yield from map(_with_dependencies, [members] if movable else [[task] for task in members])


def _is_movable(task: Task) -> bool:
    return isinstance(task, LoopTask) or isinstance(task.step, Call)


def _with_dependencies(tasks: list[Task]) -> Stretch:
    # Most buffers have each element written once, so only their readers wait for their writers.
    users: dict[Buffer, list[int]] = defaultdict(list)
    stretch = Stretch(tasks, [], [[] for _ in tasks])
    for position, task in enumerate(tasks):
        reads, writes = task.reads, task.writes
        rewritten = [buffer for buffer in (*reads, *writes) if buffer.rewritten]
        stretch.needs.append(sorted({n for b in (*reads, *rewritten) for n in users.get(b, ())}))
        for earlier in stretch.needs[-1]:
            stretch.followers[earlier].append(position)
        for buffer in writes:
            users[buffer].append(position)
        for buffer in rewritten:
            users[buffer] = [position]
    return stretch


def _from_the_inputs(stretch: Stretch, newest_first: bool) -> Iterator[int]:
    waiting = [len(needs) for needs in stretch.needs]
    ready = deque(position for position, count in enumerate(waiting) if count == 0)
    while ready:
        yield (position := ready.popleft())
        for follower in stretch.followers[position]:
            waiting[follower] -= 1
        freed = [follower for follower in stretch.followers[position] if waiting[follower] == 0]
        if newest_first:
            ready.extendleft(reversed(freed))
        else:
            ready.extend(freed)


def _from_the_outputs(stretch: Stretch) -> Iterator[int]:
    """Run each task just before the first that needs it."""
    done: set[int] = set()
    stack = [n for n, followers in enumerate(stretch.followers) if not followers][::-1]
    while stack:
        if missing := [n for n in stretch.needs[stack[-1]] if n not in done]:
            stack += missing[::-1]
        elif (position := stack.pop()) not in done:
            done.add(position)
            yield position


ORDERS: dict[str, Callable[[Stretch], Iterator[int]]] = {
    "stable": lambda stretch: iter(range(len(stretch.tasks))),
    "dfs": lambda stretch: _from_the_inputs(stretch, newest_first=True),
    "bfs": lambda stretch: _from_the_inputs(stretch, newest_first=False),
    "reverse_dfs": _from_the_outputs,
}


def reorder(tasks: Sequence[Task], order: str) -> list[Task]:
    if order == "stable":
        return list(tasks)
    return [part.tasks[n] for part in stretches(tasks) for n in ORDERS[order](part)]
