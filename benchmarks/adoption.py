"""Other people's libraries, with and without patch_onnxruntime(): python -m benchmarks.adoption

The first run makes a virtual environment that holds them beside this checkout, and fetches and
compiles their models. Every time is the least of some new processes, on a warm cache.
"""

import argparse
import json
import os
import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.report import Report, describe_machine, milliseconds, times

HERE = Path(__file__).parent
LIBRARIES = ("fastembed", "rapidocr", "optimum", "magika")
RUNTIMES = ("graphkiln", "onnxruntime")
TOLERANCE = 1e-4

OPEN_SESSION = """
import json, sys, time, numpy
start = time.perf_counter()
open_session = __import__(sys.argv[2]).InferenceSession
imported = time.perf_counter()
session = open_session(sys.argv[1])
opened = time.perf_counter()
assert getattr(session, "fallback_reason", None) is None
print(json.dumps({"import": imported - start, "open": opened - imported}))
"""


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder, self._python = folder, folder / "venv/bin/python"
        if not self._python.exists():
            venv.create(folder / "venv", with_pip=True)
        if not (ready := folder / "ready").exists():
            wanted = ["-e", HERE.parent, "-r", HERE / "requirements-adoption.txt"]
            subprocess.run([self._python, "-m", "pip", "install", "-q", *wanted], check=True)
            self.run_program("prepare", "onnxruntime")
            ready.touch()

    def run_program(self, name: str, runtime: str) -> dict[str, Any]:
        return self.run(HERE / "adoption_programs.py", name, self.folder, runtime)

    def run(self, *arguments: str | Path) -> dict[str, Any]:
        variables = os.environ | {"GRAPHKILN_STORE": str(self.folder / "store")}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        command = [self._python, "-P", *arguments]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return dict(json.loads(done.stdout.splitlines()[-1]))


def in_turns(run: Callable[[str], dict[str, Any]], rounds: int) -> list[list[dict[str, Any]]]:
    """Return our runs and ONNX Runtime's."""
    run("graphkiln")  # Which warms the cache.
    pairs = [[run(runtime) for runtime in RUNTIMES] for _ in range(rounds)]
    return [list(runs) for runs in zip(*pairs, strict=True)]


def least(runs: list[dict[str, Any]], *parts: str) -> float:
    return float(sum(min(run[part] for run in runs) for part in parts))


def compare_libraries(place: Environment, names: list[str], rounds: int, report: Report) -> bool:
    columns = "start ms", "its start ms", "work ms", "its work ms", "end to end", "results"
    report.table("beside ONNX Runtime", "models compiled", *columns)
    all_same = True
    for name in names:
        ours, theirs = in_turns(lambda runtime, n=name: place.run_program(n, runtime), rounds)
        got, wanted = ours[0]["result"], theirs[0]["result"]
        same, verdict = got == wanted, "same"
        if name == "fastembed":
            error = np.abs(np.subtract(got, wanted)).max()
            same, verdict = error <= TOLERANCE, f"within {error:.0e}"
        cells = [least(runs, part) for part in ("start", "work") for runs in (ours, theirs)]
        ratio = least(theirs, "start", "work") / least(ours, "start", "work")
        shown = *map(milliseconds, cells), times(ratio), verdict if same else "DIFFERENT"
        report.row(name, ours[0]["compiled"], *shown)
        all_same &= bool(same and ours[0]["compiled"])
    return all_same


def compare_starts(place: Environment, rounds: int, report: Report) -> None:
    report.say("Opening a session, and the same with the import that a process pays for once:\n")
    columns = "open ms", "its open ms", "speed-up", "with import ms", "its ms", "speed-up"
    report.table("model", "MB", *columns, first_width=36)
    patterns = "venv/lib/*/*/rapidocr/models/*.onnx", "embedder/*/*.onnx", "classifier/*.onnx"
    for path in (path for pattern in patterns for path in sorted(place.folder.glob(pattern))):
        runs = in_turns(lambda runtime, p=path: place.run("-c", OPEN_SESSION, p, runtime), rounds)
        cells = []
        for parts in (["open"], ["import", "open"]):
            ours, theirs = (least(each, *parts) for each in runs)
            cells += [milliseconds(ours), milliseconds(theirs), times(theirs / ours)]
        label = path.relative_to(place.folder).parts[0] if path.stem == "model" else path.stem
        size = f"{path.stat().st_size / 1e6:.1f}"
        report.row(label, size, *cells)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.adoption", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(LIBRARIES)} and start")
    parser.add_argument("--folder", type=Path, default=HERE.parent / ".tools/adoption")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="put it into docs/onnxruntime.md")
    arguments = parser.parse_args()
    parts = arguments.parts or [*LIBRARIES, "start"]
    if unknown := set(parts) - {*LIBRARIES, "start"}:
        parser.error(f"no part {unknown.pop()!r}")
    place, report = Environment(arguments.folder.absolute()), Report()
    report.say(describe_machine(["onnxruntime"]) + "\n")
    names = [name for name in LIBRARIES if name in parts]
    all_same = not names or compare_libraries(place, names, arguments.rounds, report)
    if "start" in parts:
        compare_starts(place, arguments.rounds, report)
    if not all_same:
        sys.exit("A library's results differ, or none of its models was compiled.")
    if arguments.write:
        report.write("adoption")


if __name__ == "__main__":
    main()
