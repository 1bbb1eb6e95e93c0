"""`precision: auto` on real data: `python -m benchmarks.auto [MODEL...] [--target T] [--no-peers]`.

All models share one store, which starts empty, so the first search also compiles the kernels.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import quantization

from benchmarks import peers
from benchmarks.comparison import prepare, real_outputs
from benchmarks.corpus import EVERY_MODEL, Feed, Model
from benchmarks.quantizer import quantize
from benchmarks.report import Report, describe_machine, milliseconds, times
from graphkiln.dashboard.plans import read_report
from graphkiln.pipeline.measure.timing import race
from graphkiln.runtime import read_description

MODELS = ("minilm", "e5-small", "resnet50", "vit-base")
TOLERANCE = 0.005

_RACE_SECONDS = 3
_PEER_ROWS = 16  # A peer that breaks the budget on these is not run on the others.


@dataclass
class Rows:
    """Real inputs, and ONNX Runtime's fp32 outputs for them, which are worked out once."""

    feeds: Sequence[Feed]
    reference: peers.Run

    def __post_init__(self) -> None:
        self._exact: dict[int, Sequence[Any]] = {}

    def errors(self, run: peers.Run, numbers: Sequence[int]) -> Iterator[float]:
        for number in numbers:
            feed = self.feeds[number]
            if number not in self._exact:
                self._exact[number] = real_outputs(self.reference, feed)
            yield max(map(_cosine_error, real_outputs(run, feed), self._exact[number]))

    def error(self, run: peers.Run, may_stop: bool = False) -> float:
        first = max(self.errors(run, range(_PEER_ROWS)))
        if may_stop and first > TOLERANCE:
            return first
        return max(first, *self.errors(run, range(_PEER_ROWS, len(self.feeds))))


def _cosine_error(got: Any, exact: Any) -> float:
    got, exact = np.asarray(got, float), np.asarray(exact, float)
    lengths = np.linalg.norm(got, axis=-1) * np.linalg.norm(exact, axis=-1)
    return float(1 - ((got * exact).sum(-1) / lengths).min())


def _compile(model: Model, store: Path, *flags: object, cores: int = 2) -> dict[str, Any]:
    command = [sys.executable, "-m", "graphkiln", "compile", model.path, "--json", *flags]
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    printed = subprocess.run(
        list(map(str, command)),
        env={**os.environ, "GRAPHKILN_STORE": str(store)},
        preexec_fn=partial(os.sched_setaffinity, 0, allowed),
        stdout=subprocess.PIPE,
        check=True,
    )
    return dict(json.loads(printed.stdout))


def _search_flags(model: Model, target: str, path: Path) -> list[object]:
    shapes = [f"--shape={name}={'x'.join(map(str, size))}" for name, size in model.shapes.items()]
    budget = "--metric=cosine", f"--tolerance={TOLERANCE}", f"--data={model.data_path()}"
    return [*shapes, *budget, "--precision=auto", f"--target={target}", "-o", path]


def _seconds(runs: dict[str, peers.Run], feed: Feed) -> dict[str, float]:
    timings = race({name: partial(run, feed) for name, run in runs.items()}, _RACE_SECONDS)
    return {name: timing.p50 for name, timing in timings.items()}


def _by_onnxruntime(model: Model, seen: Rows, folder: Path) -> Iterator[tuple[str, peers.Run]]:
    """Its manual advises static quantisation for CNNs, and dynamic for transformers."""
    path, feed = folder / "quantised.onnx", seen.feeds[0]
    quantize(model.path, path, seen.feeds)
    yield "ONNX Runtime, static", peers.prepare("onnxruntime", path, feed, 1, fp32=False)
    if _is_transformer(model):
        quantization.quantize_dynamic(
            model.path, path, op_types_to_quantize=["MatMul"], per_channel=True
        )
        yield "ONNX Runtime, dynamic", peers.prepare("onnxruntime", path, feed, 1, fp32=False)


def _by_nncf(model: Model, seen: Rows, folder: Path, controlled: bool) -> peers.Run:
    import nncf
    import openvino

    def validate(compiled: Any, numbers: Any) -> tuple[float, list[float]]:
        cosines = [1 - e for e in seen.errors(lambda f: compiled(f).to_tuple(), list(numbers))]
        return min(cosines), cosines

    nncf.disable_logging()
    source = openvino.Core().read_model(model.path)
    source.reshape(model.shapes)
    data = nncf.Dataset(range(len(seen.feeds)), seen.feeds.__getitem__)
    settings = {"subset_size": len(seen.feeds)}
    settings["model_type"] = nncf.ModelType.TRANSFORMER if _is_transformer(model) else None
    if controlled:
        ranking = nncf.AdvancedAccuracyRestorerParameters(ranking_subset_size=4)
        settings |= {"max_drop": TOLERANCE, "advanced_accuracy_restorer_parameters": ranking}
        made = nncf.quantize_with_accuracy_control(source, data, data, validate, **settings)
    else:
        made = nncf.quantize(source, data, **settings)
    openvino.save_model(made, path := folder / f"nncf-{controlled}.xml", compress_to_fp16=False)
    return peers.prepare("openvino", path, seen.feeds[0], 1, fp32=False)


def _is_transformer(model: Model) -> bool:
    return not model.name.startswith(("resnet", "ppocr"))


def _compare_with_peers(
    model: Model, ours: peers.Run, folder: Path, add_row: Callable[..., None]
) -> None:
    seen = Rows(model.real_feeds(), _reference(model))

    def enter(runs: dict[str, peers.Run]) -> dict[str, bool]:
        """Return for each whether it is faster than ours, but breaks the budget."""
        seconds, tempting = _seconds({"": ours, **runs}, seen.feeds[0]), {}
        for name, run in runs.items():
            error, ratio = seen.error(run, may_stop=True), seconds[name] / seconds[""]
            verdict = f"{error:.1e}" if error <= TOLERANCE else f"no, {error:.1e} or more"
            add_row(model.name, name, verdict, milliseconds(seconds[name]), times(ratio))
            tempting[name] = error > TOLERANCE and ratio < 1
        return tempting

    runs = dict(_by_onnxruntime(model, seen, folder))
    if "openvino" in peers.installed() and find_spec("nncf"):
        runs["NNCF"] = _by_nncf(model, seen, folder, controlled=False)
    # Accuracy control takes long, and only widens that model, so it runs only if it could win.
    if enter(runs).get("NNCF"):
        enter({"NNCF, accuracy control": _by_nncf(model, seen, folder, controlled=True)})


def _reference(model: Model) -> peers.Run:
    return peers.prepare("onnxruntime", model.path, model.feed(), 2, fp32=True)


def _search(model: Model, target: str, folder: Path, report: Report) -> dict[str, Any]:
    flags = _search_flags(model, target, path := folder / f"{model.name}.kiln")
    searched = _compile(model, folder / "store", *flags, "--no-verify")
    verified = _compile(model, folder / "store", *flags)
    unseen, ours = Rows(model.real_feeds(unseen=True), _reference(model)), prepare(path, 1)
    theirs = peers.prepare("onnxruntime", model.path, model.feed(), 1, fp32=True)
    seconds = _seconds({"ours": ours, "theirs": theirs}, unseen.feeds[0])
    found = read_report(read_description(path))
    assert found
    report.row(
        model.name,
        found.plans[found.chosen].label,
        *map(milliseconds, seconds.values()),
        times(seconds["theirs"] / seconds["ours"]),
        f"{verified['difference']:.1e}",
        f"{unseen.error(ours):.1e}",
        f"{searched['seconds']:.0f} + {verified['seconds']:.0f}",
    )
    return searched


def _repeat(
    model: Model, target: str, searched: dict[str, Any], folder: Path, report: Report
) -> None:
    """Search for the first model again on one core, and replay its plan, each in an empty store."""
    flags = _search_flags(model, target, path := folder / "again.kiln")
    alone = _compile(model, folder / "one-core", *flags, "--no-verify", cores=1)["seconds"]
    ratio = times(alone / searched["seconds"])
    report.say(f"On one core, {model.name}'s search takes {alone:.0f} s, so two give {ratio}.")
    replay = "--replay", searched["output"], "--no-verify", "-o", path
    replayed = _compile(model, folder / "empty", *replay)
    same = "the same bytes" if replayed["sha256"] == searched["sha256"] else "OTHER BYTES"
    report.say(
        f"Replaying its plan in an empty store gives {same}, in {replayed['seconds']:.0f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--target", default="host")
    parser.add_argument("--no-peers", action="store_true", help="Leave out the quantisers.")
    parser.add_argument("--no-repeat", action="store_true", help="Leave out one core and replay.")
    parser.add_argument("--write", action="store_true", help="Put it into docs/benchmarks.md.")
    asked = parser.parse_args()
    models, report = [EVERY_MODEL[name] for name in asked.models], Report()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        columns = "ms", "ONNX Runtime ms", "speed-up", "error", "unseen error", "search + verify s"
        report.table("model", "nodes by precision", *columns, first_width=10)
        searches = [_search(model, asked.target, folder, report) for model in models]
        if not asked.no_repeat:
            _repeat(models[0], asked.target, searches[0], folder, report)
        if not asked.no_peers:
            report.say("The quantisers, given the same data:\n")
            columns = "quantiser and method", "error within the budget", "ms", "our speed-up"
            report.table("model", *columns, first_width=10)
            for model, searched in zip(models, searches, strict=True):
                _compare_with_peers(model, prepare(Path(searched["output"]), 1), folder, report.row)
    report.say(describe_machine(peers.installed()))
    if asked.write:
        report.write("auto")


if __name__ == "__main__":
    main()
