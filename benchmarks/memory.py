"""How close the memory plan comes to the least that its order of tasks allows."""

from collections import Counter
from itertools import accumulate

from benchmarks.report import Report
from benchmarks.settings import Settings
from graphkiln.runtime import read_description
from graphkiln.runtime.description import Gear


def memory(settings: Settings, report: Report) -> None:
    """Planned memory on a single stream, beside the largest set of live tensors."""
    report.table("model", "planned MB", "live MB", "excess")
    for model in settings.models():
        path = settings.compile(model.path, model.shapes, max_streams=1)
        gear = read_description(path).gears[0]
        path.unlink()
        if all(isinstance(size, int) for port in gear.outputs for size in port.shape or ()):
            planned, live = _planned(gear), _most_live(gear)
            cells = f"{planned / 1e6:.2f}", f"{live / 1e6:.2f}", f"{planned / live - 1:.1%}"
            report.row(model.name, *cells)


def _planned(gear: Gear) -> int:
    ends: Counter[int] = Counter()
    for block in gear.blocks:
        ends[block.arena] = max(ends[block.arena], block.offset + block.size)
    return ends.total()


def _most_live(gear: Gear) -> int:
    changes = [0] * (len(gear.tasks) + 2)
    for block in gear.blocks:
        changes[block.first_task] += block.size
        changes[block.last_task + 1] -= block.size
    return max(accumulate(changes))
