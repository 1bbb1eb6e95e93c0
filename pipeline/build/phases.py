"""When each size becomes known in a run, and what can be done from then on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from graphkiln.pipeline.codegen.ir.calls import Bind
from graphkiln.pipeline.codegen.ir.control import Begin, End, Fetch, Repeat
from graphkiln.pipeline.codegen.ir.trace import Guard, Step
from graphkiln.pipeline.codegen.schedule.tasks import Task, step_of
from graphkiln.pipeline.graph.dims import Dim, Expr, Symbol
from graphkiln.pipeline.graph.terms import Term, walk

START = -1
"""The time before the first task, when the free dimensions are known."""


def _symbols_bound(step: Step | None) -> Iterable[Symbol]:
    if isinstance(step, Bind | Fetch):
        return step.symbols.values()
    return [step.counter] if isinstance(step, Repeat) else []


class Readiness:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self._times: dict[Term, int] = {
            symbol: time
            for time, task in enumerate(tasks)
            for symbol in _symbols_bound(step_of(task))
        }

    def time_of(self, sizes: Sequence[Dim]) -> int:
        """Return the task after which all these sizes can be computed."""
        times = self._times
        for term in walk(sizes, stop=times.__contains__):
            if term not in times:
                times[term] = max((times[child] for child in term.children), default=START)
        return max((times[size] for size in sizes if isinstance(size, Expr)), default=START)


def hoist_guards(tasks: Sequence[Task]) -> list[Task]:
    """Move each check to where it first can be made, ahead of any memory sized on trust of it."""
    readiness = Readiness(tasks)
    after: dict[int, dict[Dim, Task]] = defaultdict(dict)
    opened = [START]
    for time, task in enumerate(tasks):
        step = step_of(task)
        if isinstance(step, Begin):
            opened.append(time)
        elif isinstance(step, End):
            opened.pop()
        elif isinstance(step, Guard):
            condition = step.check.condition
            after[max(opened[-1], readiness.time_of([condition]))].setdefault(condition, task)
    result = list(after[START].values())
    for time, task in enumerate(tasks):
        if not isinstance(step_of(task), Guard):
            result += [task, *after.get(time, {}).values()]
    return result
