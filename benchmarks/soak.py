"""Use a model as a server would, with the runtime alone. Linux only; see scripts/check-runtime.

python benchmarks/soak.py MODEL.kiln INPUTS.npz EXPECTED_OUTPUTS.npz
"""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import graphkiln_runtime
import numpy as np

CALLERS, CALLS, CYCLES, WARM_UP = 8, 50, 1000, 50
TOLERANCE = 2e-4
MOST_GROWTH = {"resident kB": 1024, "mappings": 2, "threads": 0, "descriptors": 0}


def call_from_threads(path: str, inputs: dict[str, Any], expected: list[Any]) -> None:
    # Each caller has inputs of its own, so that sharing any memory would show.
    feeds = [{k: np.roll(v, shift) for k, v in inputs.items()} for shift in range(CALLERS)]
    with graphkiln_runtime.load(path, threads=2) as model:
        alone = [list(model.run(feed).values()) for feed in feeds]
        for found, wanted in zip(alone[0], expected, strict=True):
            assert np.abs(found - wanted).max() <= TOLERANCE * np.abs(wanted).max()

        def call(caller: int) -> None:
            for _ in range(CALLS):
                assert all(map(np.array_equal, model.run(feeds[caller]).values(), alone[caller]))

        with ThreadPoolExecutor(CALLERS) as threads:
            list(threads.map(call, range(CALLERS)))
    print(f"{CALLERS} threads made {CALLS} calls each, and all answers were right.")


def cycle(path: str, inputs: dict[str, Any], count: int) -> dict[str, int]:
    """Load, run and close `count` times. Return what the process then holds."""
    for _ in range(count):
        with graphkiln_runtime.load(path, threads=2) as model:
            model.run(inputs)
    process = Path("/proc/self")
    status = dict(re.findall(r"(\w+):\s*(\d+)", (process / "status").read_text()))
    return {
        "resident kB": int(status["VmRSS"]),
        "mappings": (process / "maps").read_text().count("\n"),
        "threads": int(status["Threads"]),
        "descriptors": len(list((process / "fd").iterdir())),
    }


def main(path: str, inputs_file: str, outputs_file: str) -> None:
    inputs = dict(np.load(inputs_file))
    call_from_threads(path, inputs, list(np.load(outputs_file).values()))
    before, after = cycle(path, inputs, WARM_UP), cycle(path, inputs, CYCLES)
    for name in MOST_GROWTH:
        print(f"{name}: {before[name]} before and {after[name]} after {CYCLES} cycles")
    assert all(after[name] - before[name] <= most for name, most in MOST_GROWTH.items())


if __name__ == "__main__":
    main(*sys.argv[1:])
