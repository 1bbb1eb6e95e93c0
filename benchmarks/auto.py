"""`precision: auto` on real data: `python -m benchmarks.auto [MODEL...] [--steps STEP,...]`.

  search   Each model's search, its speed, and its error on unseen rows. They share one store, which
           starts empty, so the first search also compiles the kernels.
  replay   The plans again, each in an empty store.
  peers    ONNX Runtime's quantiser and NNCF, on the same data.
  control  NNCF with accuracy control, where plain NNCF is faster than ours but breaks the budget.

With --folder, a later run goes on from the models and the rows that are there, and shows them all.
Delete a row's .json file to measure it again.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import auto_peers, peers
from benchmarks.auto_peers import TOLERANCE, Rows
from benchmarks.comparison import prepare
from benchmarks.corpus import EVERY_MODEL, Feed, Model
from benchmarks.report import Report, describe_machine, milliseconds, times
from graphkiln.dashboard.plans import read_report
from graphkiln.pipeline.measure.timing import race
from graphkiln.runtime import read_description

MODELS = ("minilm", "e5-small", "resnet50", "vit-base")
STEPS = ("search", "replay", "peers", "control")

_RACE_SECONDS = 2
_CORES = 2

Row = dict[str, Any]


@dataclass(frozen=True)
class Peer:
    name: str
    step: str
    runtime: str
    file: str
    quantize: Callable[[Model, Path], None]


_ONNXRUNTIME = Peer("ONNX Runtime", "peers", "onnxruntime", "ort.onnx", auto_peers.by_onnxruntime)
_NNCF = Peer("NNCF", "peers", "openvino", "nncf.xml", auto_peers.by_nncf)
_CONTROLLED = Peer(
    "NNCF, accuracy control",
    "control",
    "openvino",
    "controlled.xml",
    auto_peers.by_nncf_with_accuracy_control,
)


@dataclass(frozen=True)
class Bench:
    folder: Path
    steps: Sequence[str]
    target: str
    peer_seconds: float

    def kept(self, step: str, name: str, measure: Callable[[], Row]) -> Row | None:
        """Return a row from the folder, or else measure it if its step was asked for."""
        path = self.folder / f"{name}.json"
        if step in self.steps and not path.exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text()) if path.exists() else None

    def search(self, model: Model) -> Row:
        budget = "--metric=cosine", f"--tolerance={TOLERANCE}", f"--data={model.data_path()}"
        flags = *model.shape_flags, *budget, "--precision=auto", f"--target={self.target}"
        path, store = self._path(model), self.folder / "store"
        searched = _compile(model, path, store, *flags, "--no-verify")
        verified = _compile(model, path, store, *flags)
        unseen, ours = Rows(model, unseen=True), prepare(path, 1)
        theirs = peers.prepare("onnxruntime", model.path, model.feed(), 1, fp32=True)
        found = read_report(read_description(path))
        assert found
        return {
            "plan": found.plans[found.chosen].label,
            "sha256": searched["sha256"],
            "seconds": _seconds([ours, theirs], unseen.feeds[0]),
            "errors": [verified["difference"], max(unseen.errors(ours))],
            "took": [searched["seconds"], verified["seconds"]],
        }

    def replay(self, model: Model) -> Row:
        with tempfile.TemporaryDirectory(dir=self.folder) as empty:
            flags = f"--replay={self._path(model)}", "--no-verify"
            return _compile(model, Path(empty, "again.kiln"), Path(empty, "store"), *flags)

    def peer_rows(self, model: Model) -> Iterator[tuple[Peer, Row]]:
        rows = Rows(model)
        for peer in (_ONNXRUNTIME, _NNCF, _CONTROLLED):
            if peer.runtime not in peers.installed():
                return
            measure = partial(self._beside, peer, model, rows)
            if not (row := self.kept(peer.step, f"{model.name}-{peer.file}", measure)):
                return
            yield peer, row
            # Accuracy control only widens NNCF's model, so it runs only where it could win.
            if peer is _NNCF and not (row["error"] > TOLERANCE and _speedup(row) < 1):
                return

    def _beside(self, peer: Peer, model: Model, rows: Rows) -> Row:
        path, started = self.folder / f"{model.name}-{peer.file}", time.perf_counter()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            try:
                limit = self.peer_seconds if peer is _CONTROLLED else None
                pool.apply_async(peer.quantize, (model, path)).get(limit)
            except multiprocessing.TimeoutError:
                return {"took": self.peer_seconds}
        took, error = time.perf_counter() - started, 0.0
        theirs = peers.prepare(peer.runtime, path, rows.feeds[0], 1, fp32=False)
        for each in rows.errors(theirs):
            if (error := max(error, each)) > TOLERANCE:
                break
        seconds = _seconds([prepare(self._path(model), 1), theirs], rows.feeds[0])
        return {"took": took, "error": error, "seconds": seconds}

    def _path(self, model: Model) -> Path:
        return self.folder / f"{model.name}.kiln"


def _compile(model: Model, path: Path, store: Path, *flags: str) -> Row:
    command = [sys.executable, "-m", "graphkiln", "compile", model.path, "-o", path, "--json"]
    printed = subprocess.run(
        [*command, *flags],
        env={**os.environ, "GRAPHKILN_STORE": str(store)},
        preexec_fn=partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:_CORES]),
        stdout=subprocess.PIPE,
        check=True,
    )
    return dict(json.loads(printed.stdout))


def _seconds(runs: Sequence[peers.Run], feed: Feed) -> list[float]:
    timings = race({run: partial(run, feed) for run in runs}, _RACE_SECONDS)
    return [timing.p50 for timing in timings.values()]


def _speedup(row: Row) -> float:
    ours, theirs = row["seconds"]
    return float(theirs / ours)


def _report_searches(bench: Bench, models: Sequence[Model], report: Report) -> dict[str, Row]:
    columns = "ms", "ONNX Runtime fp32 ms", "speed-up", "error", "unseen error", "search + verify s"
    report.table("model", "nodes by precision", *columns, first_width=10)
    searches = {}
    for model in models:
        if row := bench.kept("search", model.name, partial(bench.search, model)):
            searches[model.name] = row
            report.row(
                model.name,
                row["plan"],
                *map(milliseconds, row["seconds"]),
                times(_speedup(row)),
                *(f"{error:.4f}" for error in row["errors"]),
                " + ".join(f"{seconds:.0f}" for seconds in row["took"]),
            )
    return searches


def _report_replays(bench: Bench, searches: dict[str, Row], report: Report) -> None:
    outcomes = []
    for name, searched in searches.items():
        if row := bench.kept("replay", f"{name}-replay", partial(bench.replay, EVERY_MODEL[name])):
            which = "the same" if row["sha256"] == searched["sha256"] else "OTHER"
            outcomes.append(f"{name} has {which} bytes ({row['seconds']:.0f} s)")
    if outcomes:
        report.say(f"Replayed in an empty store, {', '.join(outcomes)}.")


def _report_peers(bench: Bench, models: Sequence[Model], report: Report) -> None:
    found = ((model, *each) for model in models for each in bench.peer_rows(model))
    for number, (model, peer, row) in enumerate(found):
        if not number:
            report.say("The other quantisers, on the same data:\n")
            columns = "within the budget", "ms", "our speed-up", "quantising s"
            report.table("model", "quantiser and method", *columns, first_width=10)
        cells = ["stopped unfinished", "", ""]
        if error := row.get("error"):
            verdict = f"yes, {error:.4f}" if error <= TOLERANCE else f"no, {error:.4f} or more"
            cells = [verdict, milliseconds(row["seconds"][1]), times(_speedup(row))]
        report.row(model.name, peer.name, *cells, f"{row['took']:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.auto",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--steps", type=lambda text: text.split(","), default=STEPS)
    parser.add_argument("--folder", type=Path, help="Where to keep the models and the rows.")
    parser.add_argument("--target", default="host")
    parser.add_argument("--peer-seconds", type=float, default=300, help="For accuracy control.")
    parser.add_argument("--write", action="store_true", help="Put it into docs/precision.md.")
    asked = parser.parse_args()
    if unknown := {*asked.steps} - {*STEPS} | {*asked.models} - EVERY_MODEL.keys():
        parser.error(f"There is no such model or step: {', '.join(sorted(unknown))}")
    report = Report()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(asked.folder or Path(scratch), asked.steps, asked.target, asked.peer_seconds)
        bench.folder.mkdir(parents=True, exist_ok=True)
        searches = _report_searches(bench, [EVERY_MODEL[name] for name in asked.models], report)
        if not searches:
            parser.error("The other steps need the step search, or a --folder that has had it.")
        _report_replays(bench, searches, report)
        _report_peers(bench, [EVERY_MODEL[name] for name in searches], report)
    report.say(describe_machine(peers.installed()))
    if asked.write:
        report.write("auto")


if __name__ == "__main__":
    main()
