"""What `graphkiln bench` times, a compiled model or its `Rival`, and what each costs to start."""

import re
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import ClassVar

from graphkiln.pipeline.formats.rival import Feeds, Rival, Run
from graphkiln.runtime.errors import GraphKilnError


@dataclass(frozen=True)
class Compiled:
    name: ClassVar[str] = "GraphKiln"
    path: Path
    threads: int

    def load(self) -> Run:
        from graphkiln.runtime import load

        return load(self.path, threads=self.threads).run


Contestant = Compiled | Rival


@dataclass(frozen=True)
class Start:
    load_seconds: float  # With the runtime's imports.
    first_run_seconds: float
    peak_bytes: int  # Resident, beyond the interpreter, NumPy and the inputs.


def measure_start(contestant: Contestant, feeds: Feeds) -> Start:
    """Load and run once in a new process, where nothing is imported or allocated yet."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            return process.submit(_start, contestant, feeds).result()
        except BrokenProcessPool:
            raise GraphKilnError(
                f"The process died while {contestant.name} loaded and first ran the model.",
                hint="It crashed, or was killed for lack of memory. Try smaller shapes.",
            ) from None


def _start(contestant: Contestant, feeds: Feeds) -> Start:
    memory, began = _peak_resident_bytes(), time.perf_counter()
    run = contestant.load()
    loaded = time.perf_counter()
    run(feeds)
    return Start(loaded - began, time.perf_counter() - loaded, _peak_resident_bytes() - memory)


def _peak_resident_bytes() -> int:
    # On Linux, getrusage's figure starts at the parent's. macOS has no /proc, and counts in bytes.
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
