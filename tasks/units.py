"""Sizes, durations and speeds, as people write and read them."""

import math
import re
from collections.abc import Mapping
from typing import Any

_PREFIXES = {
    "": 1,
    **{unit: 1000**power for power, unit in enumerate("kmgt", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("kmgt", 1)},
}
_BYTES = _PREFIXES | {f"{prefix}b": size for prefix, size in _PREFIXES.items()}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_bytes(value: object) -> int:
    return round(_amount(value, _BYTES, "a size such as 500MB or 8GiB"))


def parse_seconds(value: object) -> float:
    return _amount(value, _SECONDS, "a duration such as 90s, 30m, 2h or 7d")


def show_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def show_seconds(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def show_figure(value: float, decimals: int) -> str:
    """Give a number this many decimals, or more if it needs them to show two digits."""
    needed = 1 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{value:.{max(decimals, needed)}f}"


def show_speed(speed: Mapping[str, Any], briefly: bool = False) -> str:
    """Describe what the measure stage found."""
    ours = f"{show_figure(speed['ms'], 1)} ms"
    if briefly:
        return f"{ours}, {speed['speedup']:.2f}x" if speed["speedup"] else ours
    ours += f" on {speed['threads']} thread of {speed['cpu']}, for {speed['inputs'] or 'no inputs'}"
    if not speed["speedup"]:
        return f"{ours}; its source's runtime could not be timed"
    theirs = show_figure(speed["source_ms"], 1)
    return f"{ours}; its source takes {theirs} ms, so the speedup is {speed['speedup']:.2f}x"


def _amount(value: object, units: dict[str, int], expected: str) -> float:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"{value!r} is not {expected}")
    return float(match[1]) * units[match[2]]
