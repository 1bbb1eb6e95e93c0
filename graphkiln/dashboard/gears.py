"""Arranging a gear for the eye, on a page or a terminal: its nodes in groups, and its memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from graphkiln.runtime.description import Block, Gear

Groups = list[tuple[Any, list[str]]]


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


def placement_groups(gear: Gear) -> Groups:
    return _group(((p.engine, p.op, p.refusals), p.node) for p in gear.placements)


def fusion_groups(gear: Gear) -> Groups:
    return _group(((f.rule, f.refusal), "".join(f.sources[:1])) for f in gear.fusions)


def _group(pairs: Iterable[tuple[Any, str]]) -> Groups:
    groups = defaultdict(list)
    for key, name in pairs:
        groups[key].append(name)
    return sorted(groups.items())


def arena_sizes(gear: Gear) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for block in gear.blocks:
        sizes[block.arena] = max(sizes[block.arena], block.offset + block.size)
    return sizes


def draw_plan(gear: Gear) -> MemoryPlan:
    """Tasks run across the picture, and addresses up it, with the arenas one above another."""
    sizes = arena_sizes(gear)
    changes = [0] * (len(gear.tasks) + 2)
    for block in gear.blocks:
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
