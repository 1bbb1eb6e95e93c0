"""What `--tune` gains on the corpus: `python -m benchmarks.tune [MODEL...] [--write]`.

The models are tuned in turn, in one store that starts empty. Each is then timed in turns with its
untuned build, unless they are the same file.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import graphkiln
from benchmarks.corpus import E5, EVERY_MODEL, MODELS, Model
from benchmarks.report import Report, count_threads, describe_machine, milliseconds, summarise
from graphkiln.pipeline.measure.timing import race
from graphkiln.store import open_store, upkeep

_THREADS = (1, 2)
_RACE_SECONDS, _LEAST_ROUNDS = 3, 9
_STORE_BYTES = 2 * 10**9
_SIBLINGS = {"minilm": E5}  # It has other weights and twice the layers, of the same sizes.


def _compile(model: Model, store: Path, output: Path, *flags: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "graphkiln", "compile", model.path, "--json", "-o", output]
    printed = subprocess.run(
        list(map(str, [*command, *model.shape_flags, *flags])),
        env={**os.environ, "GRAPHKILN_STORE": str(store)},
        stdout=subprocess.PIPE,
        check=True,
    )
    return dict(json.loads(printed.stdout))


def _seconds(model: Model, paths: Sequence[Path], threads: int) -> list[float]:
    feed = model.feed()
    runs = {path: partial(graphkiln.load(path, threads=threads).run, feed) for path in paths}
    return [timing.p50 for timing in race(runs, _RACE_SECONDS, _LEAST_ROUNDS).values()]


def _tune(model: Model, folder: Path, report: Report) -> tuple[dict[str, Any], list[float]]:
    """Add the model's row, and return its tuned build and its speed-ups."""
    store, paths = folder / "store", [folder / "untuned.kiln", folder / f"{model.name}.kiln"]
    untuned = _compile(model, store, paths[0], "--option=search=false", "--no-verify")
    tuned = _compile(model, store, paths[1], "--tune", "--no-verify")
    speedups, cells = [1.0] * len(_THREADS), ["", "same file"] * len(_THREADS)
    if tuned["sha256"] != untuned["sha256"]:
        _compile(model, store, paths[1], "--tune")  # Which only verifies it.
        pairs = [_seconds(model, paths, threads) for threads in _THREADS]
        speedups = [before / after for before, after in pairs]
        cells = [cell for a, b in pairs for cell in (milliseconds(b), f"{a / b:.3f}x")]
    counts = (tuned["tuning"][name] for name in ("problems", "timed", "improved"))
    report.row(model.name, *counts, f"{tuned['seconds']:.0f}", *cells)
    upkeep.collect(open_store(str(store)), _STORE_BYTES, min_age=0)
    return tuned, speedups


def _share(first: Model, second: Model, folder: Path, report: Report) -> None:
    built = _compile(second, folder / "store", folder / "second.kiln", "--tune", "--no-verify")
    counts = "{timed} of its {problems} problems".format_map(built["tuning"])
    report.say(f"After {first.name}, tuning {second.name} times {counts}.")


def _replay(model: Model, tuned: dict[str, Any], folder: Path, report: Report) -> None:
    flags = "--replay", tuned["output"], "--no-verify"
    again = _compile(model, folder / "empty", folder / "again.kiln", *flags)
    same = "the same bytes" if again["sha256"] == tuned["sha256"] else "OTHER BYTES"
    report.say(f"Replaying {model.name} in an empty store gives {same}.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tune", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL")
    parser.add_argument("--write", action="store_true", help="Put it into docs/tuning.md.")
    asked = parser.parse_args()
    names = asked.names or [name for name, model in MODELS.items() if not model.quantised]
    models, report = {name: EVERY_MODEL[name] for name in names}, Report()
    timings = (column for n in _THREADS for column in (f"ms, {count_threads(n)}", "speed-up "))
    report.table("model", "problems", "timed", "improved", "tuning s", *timings)
    with tempfile.TemporaryDirectory(prefix="graphkiln-") as place:
        folder = Path(place)
        results = {name: _tune(model, folder, report) for name, model in models.items()}
        for number, threads in enumerate(_THREADS):
            speedups = [each[number] for _, each in results.values()]
            report.say(f"On {count_threads(threads)}: {summarise(speedups)}.")
        for name in models.keys() & _SIBLINGS.keys():
            _share(models[name], _SIBLINGS[name], folder, report)
        most = max(results, key=lambda name: results[name][0]["tuning"]["improved"])
        _replay(models[most], results[most][0], folder, report)
    report.say(describe_machine(["numpy"]))
    if asked.write:
        report.write("tune")


if __name__ == "__main__":
    main()
