"""How fast the corpus runs."""

from collections.abc import Mapping
from pathlib import Path

import graphkiln
from benchmarks import peers
from benchmarks.corpus import MODELS, Model
from benchmarks.report import Report, count_threads, milliseconds, summarise, times
from benchmarks.settings import Settings, framework_nodes
from graphkiln.cli.output import out
from graphkiln.cli.profile_tables import kernel_table, task_table
from graphkiln.pipeline.measure.profile import profile_model
from graphkiln.pipeline.measure.timing import race


def latency(settings: Settings, report: Report) -> None:
    """The corpus beside ONNX Runtime and OpenVINO, with errors and file sizes."""
    models = {model.name: model for model in settings.models()}
    report.speedups = _beside_peers(models, settings, report)
    for series, speedups in report.speedups.items():
        fp32 = [ratio for name, ratio in speedups.items() if not models[name].quantised]
        if len(fp32) > 1:
            report.say(f"{len(fp32)} fp32 models on {series}: {summarise(fp32)}.")


def shapes(settings: Settings, report: Report) -> None:
    """A large batch and a short sequence, beside the same peers."""
    models = {
        "resnet50, batch 8": MODELS["resnet50"].resized(0, 8),
        "minilm, batch 8": MODELS["minilm"].resized(0, 8),
        "minilm, sequence 16": MODELS["minilm"].resized(1, 16),
    }
    _beside_peers(
        {k: m for k, m in models.items() if m.name in (settings.names or MODELS)}, settings, report
    )


def dynamic(settings: Settings, report: Report) -> None:
    """A build with free dimensions beside a build for the one shape."""
    report.table("model", "threads", "static ms", "dynamic ms", "extra time")
    for model in settings.models("minilm", "resnet50"):
        feed = model.feed()
        builds = [settings.compile(model.path, given) for given in (model.shapes, None)]
        for threads in settings.threads:
            runs = {path: _prepare(path, feed, threads) for path in builds}
            fixed, free = (t.p50 for t in race(runs, settings.seconds, settings.rounds).values())
            extra = f"{free / fixed - 1:+.1%}"
            report.row(model.name, threads, milliseconds(fixed), milliseconds(free), extra)


def profile(settings: Settings, report: Report) -> None:
    """Where GraphKiln's time goes, by kernel and by task."""
    for model in settings.models():
        path = settings.compile(model.path, model.shapes)
        for threads in settings.threads:
            with graphkiln.load(path, threads=threads) as loaded:
                result = profile_model(loaded, model.feed(), settings.seconds)
            report.say(
                f"{model.name} on {count_threads(threads)}: {milliseconds(result.seconds)} ms"
            )
            out.print(kernel_table(result), task_table(result, settings.tasks))


def _beside_peers(
    models: Mapping[str, Model], settings: Settings, report: Report
) -> dict[str, dict[str, float]]:
    names = [f"{peers.NAMES[peer]} ms" for peer in settings.peers]
    report.table(
        "model", "threads", "GraphKiln ms", *names, "speed-up", "error", "source MB", ".kiln MB"
    )
    speedups: dict[str, dict[str, float]] = {count_threads(count): {} for count in settings.threads}
    fallbacks = []
    for label, model in models.items():
        path, feed = settings.compile(model.path, model.shapes), model.feed()
        reference = peers.reference_outputs(model.path, feed)
        sizes = [f"{file.stat().st_size / 1e6:.0f}" for file in (model.path, path)]
        for threads in settings.threads:
            seconds, outputs = _race(path, model, threads, settings)
            ratio = speedups[count_threads(threads)][label] = min(seconds[1:]) / seconds[0]
            error = f"{peers.relative_error(outputs, reference):.0e}"
            report.row(label, threads, *map(milliseconds, seconds), times(ratio), error, *sizes)
        if count := framework_nodes(path):
            fallbacks.append(f"{label} ({count})")
        path.unlink()
    if fallbacks:
        report.say(f"With nodes that fall back to ONNX Runtime: {', '.join(fallbacks)}.")
    return speedups


def _race(
    path: Path, model: Model, threads: int, settings: Settings
) -> tuple[list[float], list[object]]:
    """Return the median seconds of GraphKiln and then of each peer, and GraphKiln's outputs."""
    feed = model.feed()
    runs = {"graphkiln": _prepare(path, feed, threads)}
    runs |= {peer: peers.prepare(peer, model.path, feed, threads) for peer in settings.peers}
    timings = race(runs, settings.seconds, settings.rounds)
    return [timing.p50 for timing in timings.values()], list(runs["graphkiln"]())


def _prepare(path: Path, feed: peers.Feed, threads: int) -> peers.Run:
    model = graphkiln.load(path, threads=threads)
    return lambda: list(model.run(feed).values())
