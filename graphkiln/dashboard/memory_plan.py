"""A gear's memory plan as a picture: tasks run across it, and addresses up it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from graphkiln.runtime.description import Block, Gear


@dataclass(frozen=True)
class Box:
    """A block's place in the picture, in per cent."""

    block: Block
    left: float
    top: float
    width: float
    height: float


@dataclass(frozen=True)
class MemoryPlan:
    size: int
    boxes: Sequence[Box]  # The largest first.
    fullest_task: int
    fullest_bytes: int  # Of the tensors that are live during it.


def draw_plan(gear: Gear) -> MemoryPlan:
    """Draw the arenas one above another."""
    sizes: Counter[int] = Counter()
    changes = [0] * (len(gear.tasks) + 2)
    for block in gear.blocks:
        sizes[block.arena] = max(sizes[block.arena], block.offset + block.size)
        changes[block.first_task] += block.size
        changes[block.last_task + 1] -= block.size
    floors = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    across, up = 100 / max(len(gear.tasks), 1), 100 / max(sizes.total(), 1)
    boxes = [
        Box(
            block,
            left=round(block.first_task * across, 3),
            top=round(100 - (floors[block.arena] + block.offset + block.size) * up, 3),
            width=round((block.last_task - block.first_task + 1) * across, 3),
            height=round(block.size * up, 3),
        )
        for block in sorted(gear.blocks, key=lambda block: -block.size)
    ]
    live = list(accumulate(changes))
    return MemoryPlan(sizes.total(), boxes, live.index(max(live)), max(live))
