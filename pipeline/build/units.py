"""Gathers the C of all gears into units that compile side by side."""

import struct
from collections.abc import Sequence

from graphkiln.pipeline.build.driver import Driver
from graphkiln.pipeline.engines.cpu.engine import NativeEngine
from graphkiln.pipeline.engines.cpu.toolchain import UNOPTIMISED

_BLANK = int.from_bytes(b"(offset)", "little")
_SPARE_BLANKS = 4  # So that even an empty table is like no number in the code.


def write_units(drivers: Sequence[Driver], native: NativeEngine, weight_count: int) -> list[str]:
    """The drivers' unit is first."""
    entry_points = [driver.write() for driver in drivers]
    # The driver does little but make calls, and compiles several times faster unoptimised.
    first = [UNOPTIMISED, '#include "driver.h"', '#include "scalar.h"']
    first += [*native.declarations(), _blank_offsets(weight_count), *entry_points]
    return ["\n".join(unit) + "\n" for unit in (first, *native.units())]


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
