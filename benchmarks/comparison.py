"""A table of models beside the peers, with each contestant's time and error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import graphkiln
from benchmarks import peers
from benchmarks.corpus import Feed, Model
from benchmarks.report import Report, count_threads, milliseconds, summarise, times
from benchmarks.settings import Settings, framework_nodes
from graphkiln.pipeline.measure.timing import race

_ERROR_ROWS = 4


@dataclass(frozen=True)
class Contest:
    precision: str = "fp32"  # GraphKiln's.
    fp32_peers: bool = True  # Or else they pick their precision, as they do by default.

    def run(self, models: Mapping[str, Model], settings: Settings, report: Report) -> None:
        names = ["GraphKiln", *(peers.NAMES[peer] for peer in settings.peers)]
        report.table("model", "threads", *(f"{name} ms (error)" for name in names), "speed-up")
        report.speedups = {count_threads(count): {} for count in settings.threads}
        fallbacks = []
        for label, model in models.items():
            path, errors = self._compile(model, settings), []
            for threads in settings.threads:
                runs = self._contestants(path, model, threads, settings)
                errors = errors or _errors(runs, model)
                seconds = _seconds(runs, model.feed(), settings)
                ratio = min(seconds[1:]) / seconds[0]
                report.speedups[count_threads(threads)][label] = ratio
                report.row(label, threads, *map(_cell, seconds, errors), times(ratio))
            if count := framework_nodes(path):
                fallbacks.append(f"{label} ({count})")
            path.unlink()
        for series, ratios in report.speedups.items():
            report.say(f"On {series}: {summarise(list(ratios.values()))}.")
        if fallbacks:
            report.say(f"With nodes that fall back to ONNX Runtime: {', '.join(fallbacks)}.")

    def _compile(self, model: Model, settings: Settings) -> Path:
        """A narrow build is verified, as a user's is, since that decides which nodes stay wide."""
        if self.precision == "fp32":
            return settings.compile(model.path, model.shapes)
        return settings.compile(model.path, model.shapes, verify=True, precision=self.precision)

    def _contestants(
        self, path: Path, model: Model, threads: int, settings: Settings
    ) -> list[peers.Run]:
        given = model.path, model.feed(), threads
        theirs = (peers.prepare(peer, *given, fp32=self.fp32_peers) for peer in settings.peers)
        return [prepare(path, threads), *theirs]


def prepare(path: Path, threads: int) -> peers.Run:
    model = graphkiln.load(path, threads=threads)
    return lambda feed: list(model.run(feed).values())


def _seconds(runs: Sequence[peers.Run], feed: Feed, settings: Settings) -> list[float]:
    timings = race({run: partial(run, feed) for run in runs}, settings.seconds, settings.rounds)
    return [timing.p50 for timing in timings.values()]


def _errors(runs: Sequence[peers.Run], model: Model) -> list[float]:
    """Return each one's mean error against the fp32 model, on real inputs where there are some."""
    has_rows = model.data_path().exists() and model.shapes == model.original.shapes
    feeds = model.real_feeds(unseen=True)[:_ERROR_ROWS] if has_rows else [model.feed()]
    reference = peers.reference(model.original.path)
    cases = [(feed, real_outputs(reference, feed)) for feed in feeds]
    return [
        fmean(peers.relative_error(real_outputs(run, feed), exact) for feed, exact in cases)
        for run in runs
    ]


def real_outputs(run: peers.Run, feed: Feed) -> Sequence[Any]:
    """Leave out the outputs for tokens that are padding."""
    if (mask := feed.get("attention_mask")) is None:
        return run(feed)
    return [y[mask == 1] if y.shape[:2] == mask.shape else y for y in run(feed)]


def _cell(seconds: float, error: float) -> str:
    return f"{milliseconds(seconds)} ({error:.1e})"
