"""Which kind of CPU this is. A time measured on one holds for the others of its kind."""

import hashlib
import platform
import re
from functools import cache
from pathlib import Path

from graphkiln.runtime.cpu import cpu_features

# A cloud may give several generations one name, and Arm's cores have only numbers.
_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")


@cache
def cpu_kind() -> str:
    """Return a name such as `AMD-EPYC-7763-64-Core-Processor-1a2b3c`, which a path may hold."""
    listing = Path("/proc/cpuinfo")
    first = listing.read_text(errors="replace").partition("\n\n")[0] if listing.exists() else ""
    found = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", first))
    facts = [*(found.get(field) for field in _FIELDS), *sorted(cpu_features())]
    name = re.sub(r"\((R|TM)\)|@.*", "", found.get("model name", platform.machine()))
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    return "-".join([*re.findall(r"[A-Za-z0-9]+", name), digest[:6]])
