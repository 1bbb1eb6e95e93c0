"""Plans the workspace, so that a run allocates once for each point at which sizes become known.

Several planners stack the buffers, at typical sizes, and the smallest plan wins. Where sizes are
symbolic, the driver keeps that plan's order of stacking and works the offsets out again.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from graphkiln.pipeline.build.lifetimes import Lifetime
from graphkiln.pipeline.build.phases import Readiness
from graphkiln.pipeline.codegen.schedule.tasks import Buffer, Task
from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.graph import dims

ALIGNMENT = c_constant("kiln.h", "KILN_ALIGNMENT")


@dataclass(eq=False)
class Block:
    buffer: Buffer
    life: Lifetime
    size: int  # In bytes, at typical dimensions.
    offset: int = 0
    rivals: list["Block"] = field(default_factory=list)  # Those that are live at the same time.

    @property
    def most_bytes(self) -> int:
        buffer = self.buffer
        return _aligned(math.prod(map(dims.high, buffer.tensor.shape)) * buffer.dtype.size)


@dataclass
class Arena:
    ready: int  # The task after which its blocks' sizes are known.
    blocks: list[Block]  # By offset.

    @property
    def size(self) -> int:
        return max(block.offset + block.size for block in self.blocks)

    @property
    def is_static(self) -> bool:
        return all(dims.static(block.buffer.tensor.shape) is not None for block in self.blocks)

    def most_bytes(self) -> int:
        """Return the arena's size when every dimension is as large as it may be."""
        ends: dict[Block, int] = {}
        for block in self.blocks:
            ends[block] = max((ends.get(r, 0) for r in block.rivals), default=0) + block.most_bytes
        return max(ends.values())


def _aligned(size: int) -> int:
    return max(-(-size // ALIGNMENT), 1) * ALIGNMENT


_PLANNERS: list[Callable[[Block], tuple[int, int]]] = [
    lambda block: (-block.size, block.life.first),
    lambda block: (-block.size, -block.life.last),
    lambda block: (-block.size * (block.life.last - block.life.first + 1), block.life.first),
    lambda block: (block.life.first - block.life.last, -block.size),
    lambda block: (block.life.first, -block.size),
    lambda block: (-block.life.last, -block.size),
]


def plan_memory(
    tasks: Sequence[Task], lifetimes: dict[Buffer, Lifetime], reuse: bool
) -> list[Arena]:
    readiness = Readiness(tasks)
    phases: dict[int, list[Block]] = defaultdict(list)
    for buffer, life in lifetimes.items():
        tensor = buffer.tensor
        size = dims.typical_size(tensor.shape) * buffer.dtype.size
        block = Block(buffer, life, _aligned(size))
        phases[readiness.time_of(tensor.shape)].append(block)
    stack = _stack_tightly if reuse else _stack_apart
    return [Arena(ready, stack(phases[ready])) for ready in sorted(phases)]


def _stack_apart(blocks: list[Block]) -> list[Block]:
    for below, block in pairwise(blocks):
        block.offset, block.rivals = below.offset + below.size, [below]
    return blocks


def _stack_tightly(blocks: list[Block]) -> list[Block]:
    live: list[Block] = []
    least = 0
    for block in sorted(blocks, key=lambda block: block.life.first):
        live = [other for other in live if other.life.last >= block.life.first]
        for other in live:
            other.rivals.append(block)
        block.rivals += live
        live.append(block)
        least = max(least, sum(other.size for other in live))
    plans = []
    for priority in _PLANNERS:
        offsets = _lowest_offsets(sorted(blocks, key=priority))
        plans.append((max(offset + block.size for block, offset in offsets.items()), offsets))
        if plans[-1][0] == least:
            break
    for block, offset in min(plans, key=lambda plan: plan[0])[1].items():
        block.offset = offset
    return sorted(blocks, key=lambda block: block.offset)


def _lowest_offsets(blocks: list[Block]) -> dict[Block, int]:
    offsets: dict[Block, int] = {}
    for block in blocks:
        offset = 0
        for start, size in sorted((offsets[r], r.size) for r in block.rivals if r in offsets):
            if start >= offset + block.size:
                break
            offset = max(offset, start + size)
        offsets[block] = offset
    return offsets
