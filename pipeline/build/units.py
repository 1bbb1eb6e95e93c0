"""Gathers the C of all gears into units that compile side by side."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from graphkiln.pipeline.build.driver import Driver
from graphkiln.pipeline.build.plan import Plan

_LOOPS_PER_UNIT = 24  # Starting clang costs about as much as compiling two loops.


@dataclass(frozen=True)
class EntryPoint:
    name: str
    faults: tuple[str, ...]


@dataclass(frozen=True)
class ModelCode:
    units: list[str]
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
    units = [[*headers, *declarations, "#pragma clang optimize off", *drivers]]
    texts = [text.replace("NAME", name) for text, name in loops.items()]
    for start in range(0, len(texts), _LOOPS_PER_UNIT):
        units.append(['#include "scalar.h"', *texts[start : start + _LOOPS_PER_UNIT]])
    return ModelCode(["\n".join(unit) + "\n" for unit in units], kernels, entries)


def offset_table(offsets: Iterable[int]) -> str:
    numbers = "".join(f"{offset}, " for offset in offsets)
    return f'#include "kiln.h"\nconst int64_t kiln_weight_offsets[] = {{{numbers}0}};\n'
