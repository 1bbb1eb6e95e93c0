"""How fast the corpus runs."""

from collections.abc import Sequence
from functools import partial

import graphkiln
from benchmarks.comparison import Contest, prepare
from benchmarks.corpus import HELD_OUT, HELD_OUT_QDQ, MODELS, QDQ, Model
from benchmarks.report import Report, count_threads, milliseconds
from benchmarks.settings import Settings
from graphkiln.cli.output import out
from graphkiln.cli.profile_tables import kernel_table, task_table
from graphkiln.pipeline.measure.profile import profile_model
from graphkiln.pipeline.measure.timing import race

_FP32 = [name for name, model in MODELS.items() if not model.quantised]
_SPEECH_SYNTHESIS = "piper-ljspeech"  # Rounding changes the length of its output.
_TRANSFORMERS_AND_CNNS = [name for name in _FP32 if name != _SPEECH_SYNTHESIS]
_QUANTISED = [*(model.name for model in QDQ), "minilm-int8"]


def latency(settings: Settings, report: Report) -> None:
    """The corpus in fp32, beside ONNX Runtime and OpenVINO in fp32."""
    Contest().run(_by_name(settings, _FP32), settings, report)


def bf16(settings: Settings, report: Report) -> None:
    """Transformers and CNNs in bf16, beside the peers at their default precisions."""
    models = _by_name(settings, _TRANSFORMERS_AND_CNNS)
    Contest("bf16", fp32_peers=False).run(models, settings, report)


def bf16x3(settings: Settings, report: Report) -> None:
    """The corpus in bf16x3, beside the peers in fp32. It takes AMX to gain by it."""
    Contest("bf16x3").run(_by_name(settings, _FP32), settings, report)


def int8(settings: Settings, report: Report) -> None:
    """Files from ONNX Runtime's quantiser, beside the peers at their default precisions."""
    Contest(fp32_peers=False).run(_by_name(settings, _QUANTISED), settings, report)


def held_out(settings: Settings, report: Report) -> None:
    """Five large models on which nothing was tuned, as in `latency`."""
    Contest().run(_by_name(settings, [model.name for model in HELD_OUT]), settings, report)


def held_out_int8(settings: Settings, report: Report) -> None:
    """The same five, as in `int8`."""
    models = _by_name(settings, [model.name for model in HELD_OUT_QDQ])
    Contest(fp32_peers=False).run(models, settings, report)


def shapes(settings: Settings, report: Report) -> None:
    """A large batch and a short sequence, beside the same peers."""
    models = {
        "resnet50, batch 8": MODELS["resnet50"].resized(0, 8),
        "minilm, batch 8": MODELS["minilm"].resized(0, 8),
        "minilm, sequence 16": MODELS["minilm"].resized(1, 16),
    }
    wanted = {k: m for k, m in models.items() if m.name in (settings.names or MODELS)}
    Contest().run(wanted, settings, report)


def dynamic(settings: Settings, report: Report) -> None:
    """A build with free dimensions beside a build for the one shape."""
    report.table("model", "threads", "static ms", "dynamic ms", "extra time")
    for model in settings.models("minilm", "resnet50"):
        feed = model.feed()
        builds = [settings.compile(model.path, given) for given in (model.shapes, None)]
        for threads in settings.threads:
            runs = {path: partial(prepare(path, threads), feed) for path in builds}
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


def _by_name(settings: Settings, default: Sequence[str]) -> dict[str, Model]:
    return {model.name: model for model in settings.models(*default)}
