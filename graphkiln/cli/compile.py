"""`graphkiln compile`."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphkiln.cli.arguments import DataFile, Json, MetricName, Tolerance
from graphkiln.cli.output import noting_if_slow, print_json, print_note, print_plainly, progress
from graphkiln.runtime.errors import RequestError
from graphkiln.runtime.text import one_line
from graphkiln.tasks.units import show_bytes, show_speed

if TYPE_CHECKING:
    from graphkiln.pipeline.options.parse import Resolved

_WHY_SLOW = "Still compiling. The first model for a target also builds the kernels that it uses."


def _repeatable(flag: str, form: str, meaning: str) -> Any:
    return typer.Option(flag, metavar=form, help=f"{meaning} Repeatable.", show_default=False)


def compile_model(
    model: Annotated[str, typer.Argument(help="A model file, or an hf://, https:// or s3:// URL.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default MODEL's name with .kiln.")
    ] = None,
    shapes: Annotated[
        list[str] | None, _repeatable("--shape", "NAME=1,3,224,224", "An input's shape.")
    ] = None,
    dims: Annotated[
        list[str] | None,
        _repeatable("--dim", "NAME=SIZE", "A free dimension: 8, gears 1,2,4 or a range 1..512."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="The CPU to compile for; by default host.")
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            help="fp32 (the default), bf16x3, fp16, bf16, int8, mixed_fp16, mixed_bf16 or auto."
        ),
    ] = None,
    options: Annotated[
        list[str] | None, _repeatable("--option", "KEY=VALUE", "See `graphkiln options`.")
    ] = None,
    data: DataFile = None,
    tolerance: Tolerance = None,
    metric: MetricName = None,
    verify: Annotated[bool, typer.Option(help="Compare the result with the source.")] = True,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time the result beside the source's runtime.")
    ] = False,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time the kernels' candidates, and bank the winners.")
    ] = False,
    fallback: Annotated[
        bool | None,
        typer.Option(help="Let the source framework run what cannot be compiled; on by default."),
    ] = None,
    replay: Annotated[
        Path | None,
        typer.Option(
            metavar="MODEL.kiln",
            help="Build again by this file's options, plan and kernels, with no search. Or its "
            "`inspect --json`, saved as .json.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Compile one model into a verified .kiln file."""
    from graphkiln.atc.resolve import resolve_options
    from graphkiln.pipeline.options.parse import LOCAL_OPTIONS
    from graphkiln.replay import Replay

    earlier = Replay.read(replay)
    resolved = resolve_options(
        shapes=_assignments("--shape", shapes, "x=1,3,224,224", split_last=True),
        dims=_assignments("--dim", dims, "batch=1", split_last=True),
        target=target,
        precision=precision,
        fallback=fallback,
        tune=tune or None,
        options=_assignments("--option", options, "max_streams=1"),
        beneath=earlier.options,
        strict=False,
        honoured=LOCAL_OPTIONS,
    )
    earlier.check_precision(resolved.options)
    accepted = earlier.keywords(tolerance, metric)
    build_and_report(
        model, output, resolved, as_json, data=data, verify=verify, measure=measure, **accepted
    )


def build_and_report(
    model: str, output: Path | None, resolved: "Resolved", as_json: bool = False, **keywords: Any
) -> None:
    """Build with a progress bar, and print the notes and a summary."""
    from graphkiln import api
    from graphkiln.cli.model_document import count_engines
    from graphkiln.pipeline import stages
    from graphkiln.runtime import read_description

    started = time.perf_counter()
    for note in resolved.notes:
        print_note(note)
    with progress(["capture", *stages.STAGES]) as show, noting_if_slow(_WHY_SLOW) as slow:
        begun: list[str] = []

        def count(done: int, total: int) -> None:
            show(begun[-1], f"{done}/{total} trials")

        def announce(name: str) -> None:
            begun.append(name)
            show(name)
            if name == stages.BUILD.name and slow.ident is None:
                slow.start()
            elif slow.ident is not None:
                slow.cancel()

        built = api.build(model, output, resolved, announce=announce, progress=count, **keywords)
    description = read_description(built.path)
    for note in (*built.notes, *description.notes):
        print_note(note)
    summary = {
        "output": str(built.path),
        "sha256": built.sha256,
        "bytes": built.path.stat().st_size,
        "target": description.target,
        "engines": count_engines(description),
        "cached": built.cached,
        "seconds": round(time.perf_counter() - started, 3),
        "notes": [*resolved.notes, *built.notes, *description.notes],
        **built.verdict.findings(),
        "speed": built.speed,
        "tuning": built.tuning,
    }
    if as_json:
        print_json(summary)
    elif (detail := resolved.options.get("summary")) != "none":
        if detail == "full":
            from graphkiln.cli.model_tables import print_description

            print_description(built.path, description)
        _print_summary(summary, str(built.verdict))


def _print_summary(summary: dict[str, Any], verdict: str) -> None:
    how = "from the cache" if summary["cached"] else f"in {summary['seconds']:.1f} s"
    engines = ", ".join(f"{count} {name}" for name, count in summary["engines"].items())
    wrote = f"Wrote {summary['output']} ({show_bytes(summary['bytes'])}, {summary['target']}) {how}"
    print_plainly(f"{wrote}\n  nodes: {engines}\n  {verdict}")
    if tuning := summary["tuning"]:
        counts = "problems {problems}, timed {timed}, improved {improved}".format_map(tuning)
        print_plainly(f"  tuning: {counts}; {tuning['speedup']:.2f}x as fast")
    if summary["speed"]:
        print_plainly(f"  takes {one_line(show_speed(summary['speed']))}")


def _assignments(
    flag: str, items: Iterable[str] | None, example: str, split_last: bool = False
) -> dict[str, str]:
    """Read NAME=VALUE arguments. A tensor's name may hold `=`, and so may an option's value."""
    values: dict[str, str] = {}
    for item in items or ():
        name, sign, value = item.rpartition("=") if split_last else item.partition("=")
        if not (name and sign):
            raise RequestError(f"{flag} {item} has no NAME=.", f"For example: {flag} {example}")
        if values.setdefault(name, value) != value:
            raise RequestError(f"{flag} gives {name!r} two values.", "Give it once.")
    return values
