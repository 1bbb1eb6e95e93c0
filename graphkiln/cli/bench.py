"""`graphkiln bench`."""

import json
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphkiln.cli.arguments import DataFile, Json, KilnFile
from graphkiln.cli.output import out, print_json, print_note, progress, table
from graphkiln.files import check_destination, publish
from graphkiln.runtime.errors import RequestError
from graphkiln.runtime.text import one_line
from graphkiln.tasks.units import show_bytes

if TYPE_CHECKING:
    from graphkiln.pipeline.measure.bench import Result
    from graphkiln.pipeline.measure.contestants import Contestant
    from graphkiln.pipeline.measure.profile import Profile
    from graphkiln.runtime import Model

_LAYERS_SHOWN = 10
_TASKS_SHOWN = 20


def bench(
    model: KilnFile,
    against: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="The source, to time in its own runtime.")
    ] = None,
    data: DataFile = None,
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZE", help="A free dimension's size, or a gear's."),
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="By default, every core.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time for.")] = 3,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time each task, and write a Perfetto trace.")
    ] = False,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Profile, with the trace here, not in MODEL.trace.json."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Time a compiled model, beside ONNX Runtime or TensorFlow on its source."""
    from graphkiln.pipeline.measure.bench import choose_inputs, compare
    from graphkiln.pipeline.measure.contestants import Compiled
    from graphkiln.pipeline.measure.profile import profile_model
    from graphkiln.pipeline.verify.data import read_data
    from graphkiln.runtime import load

    if trace := trace or (Path(f"{model.stem}.trace.json") if profile else None):
        check_destination(trace, model, Path(data or model), Path(against or model))
    with ExitStack() as stack:
        announce = stack.enter_context(progress(["load", "time", "profile"]))
        announce("load")
        loaded = stack.enter_context(load(model, threads=threads))
        feeds = choose_inputs(loaded, read_data(data) if data else {}, _parse_sizes(dim or []))
        rivals = [_open_rival(against, loaded, feeds, stack)] if against else []
        announce("time")
        results = compare([(Compiled(loaded.path, loaded.threads), feeds), *rivals], seconds)
        announce("profile")
        tasks = profile_model(loaded, feeds, seconds / 3) if trace else None
    if trace and tasks:
        publish(trace, json.dumps(tasks.trace()).encode(), model)
    shapes = {name: list(getattr(value, "shape", ())) for name, value in feeds.items()}
    if as_json:
        facts = {"threads": loaded.threads, "shapes": shapes, "trace": trace and str(trace)}
        print_json(facts | _document(results, tasks))
        return
    if tasks:
        _print_profile(tasks, trace)
    _print_results(results, shapes, loaded.threads)


def _parse_sizes(items: Sequence[str]) -> dict[str, int]:
    pairs = [item.rpartition("=") for item in items]
    if not all(name and size.isdecimal() for name, _, size in pairs):
        raise RequestError("--dim takes a name and one size.", "For example: --dim batch=8")
    return {name: int(size) for name, _, size in pairs}


def _open_rival(
    location: str, model: "Model", feeds: dict[str, Any], stack: ExitStack
) -> tuple["Contestant", dict[str, Any]]:
    """Return the source's runtime, and the inputs as it takes them."""
    from graphkiln.pipeline.captures import Inputs, capture_inputs
    from graphkiln.pipeline.formats.conversions import load_converted
    from graphkiln.pipeline.formats.table import find_format
    from graphkiln.pipeline.measure.bench import source_feeds
    from graphkiln.pipeline.request.options import Options
    from graphkiln.store import open_store

    store, description = open_store(), model.description
    captured = capture_inputs(Inputs(location), store)
    source = load_converted(captured.source.key, store.restricted(captured.mode))
    if not source.made(description.source_sha256):
        print_note(f"{model.path} was compiled from another file than this source.")
    opening = find_format(source.format).open_rival(
        source, store, location, description, model.threads
    )
    rival = stack.enter_context(opening)
    if not rival.obeys_outputs and json.loads(description.options).get("outputs"):
        print_note(f"The model was compiled for other outputs; {rival.name} computes the source's.")
    if converting := sorted({"images", "input_types"} & json.loads(description.options).keys()):
        feeds = source_feeds(feeds, source, Options.from_record(description.options), store)
        print_note(f"Only GraphKiln's time includes the conversion for {' and '.join(converting)}.")
    return rival, feeds


def _speedup(results: Sequence["Result"]) -> float | None:
    return results[1].timing.p50 / results[0].timing.p50 if results[1:] else None


def _document(results: Sequence["Result"], profile: "Profile | None") -> dict[str, Any]:
    from graphkiln.pipeline.measure.profile import gigaflops

    return {
        "results": [
            {"runtime": each.name, "runs": each.timing.runs, **asdict(each.start)}
            | {"p50_seconds": each.timing.p50, "p99_seconds": each.timing.p99}
            for each in results
        ],
        "speedup": _speedup(results),
        "tasks": profile
        and [
            asdict(each.task)
            | {"executions": each.executions, "seconds": each.seconds}
            | {"gflops": gigaflops(each.flops, each.seconds)}
            for each in profile.tasks
        ],
    }


def _print_profile(profile: "Profile", trace: Path | None) -> None:
    from graphkiln.cli.profile_tables import kernel_table, layer_table, task_table

    out.print(layer_table(profile, _LAYERS_SHOWN))
    out.print(kernel_table(profile), task_table(profile, _TASKS_SHOWN))
    free = profile.gear.dimensions
    if free and not all(each.task.flops for each in profile.tasks):
        flags = " ".join(f"--dim {shlex.quote(f'{each.name}=SIZE')}" for each in free)
        why = "GFLOP/s is blank where a task's size depends on a free dimension."
        out.print(f"{why} To get it, compile with {one_line(flags)}.", soft_wrap=True)
    out.print(f"Wrote {trace}, which Perfetto opens. --json lists every task.\n", soft_wrap=True)


def _print_results(results: Sequence["Result"], shapes: dict[str, Any], threads: int) -> None:
    inputs = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "no inputs"
    out.print(f"{threads} thread{'s' * (threads > 1)}; {one_line(inputs)}", soft_wrap=True)
    listing = table("", "p50", "p99", "runs", "load", "first run", "memory")
    for each in results:
        timing, start = each.timing, each.start
        listing.add_row(
            each.name,
            *(_duration(timing.p50), _duration(timing.p99), str(timing.runs)),
            *(_duration(start.load_seconds), _duration(start.first_run_seconds)),
            show_bytes(start.peak_bytes),
        )
    out.print(listing)
    if ratio := _speedup(results):
        verdict = (
            f"{ratio:.2f}x as fast as" if ratio >= 1 else f"SLOWER: {1 / ratio:.2f}x the time of"
        )
        out.print(f"{results[0].name} is {verdict} {results[1].name}.")


def _duration(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
