"""Gathers the C of all gears into units that compile side by side."""

import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from graphkiln.pipeline.build.driver import Driver
from graphkiln.pipeline.build.plan import Plan
from graphkiln.pipeline.engines.cpu.toolchain import UNOPTIMISED

_LOOPS_PER_UNIT = 24  # Starting clang costs about as much as compiling two loops.
_BLANK = int.from_bytes(b"(offset)", "little")
_SPARE_BLANKS = 4  # So that even an empty table is like no number in the code.


@dataclass(frozen=True)
class EntryPoint:
    name: str
    faults: tuple[str, ...]


@dataclass(frozen=True)
class ModelCode:
    units: list[str]  # The driver is first.
    kernels: set[str]
    entries: list[EntryPoint]


def write_code(plans: Sequence[Plan], weights: Mapping[Hashable, int]) -> ModelCode:
    loops: dict[str, str] = {}
    kernels: set[str] = set()
    drivers, entries = [], []
    for number, plan in enumerate(plans):
        driver = Driver(name := f"kiln_run_{number}", weights, loops, kernels)
        drivers.append(driver.write(plan))
        entries.append(EntryPoint(name, tuple(driver.faults)))
    headers = [f'#include "{name}.h"' for name in ("driver", "scalar", *sorted(kernels))]
    declarations = [f"kiln_loop {name};" for name in loops.values()]
    # The driver only makes calls, and compiles several times faster unoptimised.
    units = [[UNOPTIMISED, *headers, *declarations, _blank_offsets(len(weights)), *drivers]]
    texts = [text.replace("NAME", name) for text, name in loops.items()]
    for start in range(0, len(texts), _LOOPS_PER_UNIT):
        units.append(['#include "scalar.h"', *texts[start : start + _LOOPS_PER_UNIT]])
    return ModelCode(["\n".join(unit) + "\n" for unit in units], kernels, entries)


def with_offsets(driver: bytes, offsets: Sequence[int]) -> bytes:
    """Fill in the table of the weights' offsets in the driver's object.

    The code is compiled without them, so that clang can work while the weights are merged, and
    its objects serve again when only the weights change.
    """
    blanks = [_BLANK] * _SPARE_BLANKS
    empty, filled = (
        struct.pack(f"<{len(table)}q", *table)
        for table in ([*[_BLANK] * len(offsets), *blanks], [*offsets, *blanks])
    )
    assert driver.count(empty) == 1
    return driver.replace(empty, filled)


def _blank_offsets(count: int) -> str:
    blanks = f"[0 ... {count + _SPARE_BLANKS - 1}] = {_BLANK}"
    return f"__attribute__((used)) static const volatile int64_t weight_offsets[] = {{{blanks}}};"
