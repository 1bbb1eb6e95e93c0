"""`graphkiln inspect`: what a compiled model takes and gives, what runs where, and why."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from graphkiln.cli.arguments import Json, KilnFile
from graphkiln.cli.output import err, out, print_json, table
from graphkiln.files import check_destination, publish
from graphkiln.runtime.description import Description, FreeDimension, Gear, Port
from graphkiln.runtime.errors import RequestError
from graphkiln.tasks.units import show_bytes

_NAMES_SHOWN = 3


def inspect(
    model: KilnFile,
    nodes: Annotated[bool, typer.Option("--nodes", help="List every node and task.")] = False,
    html: Annotated[
        bool, typer.Option("--html", help="Write a page. This runs the model, for its profile.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PAGE.html", help="By default, MODEL.html."),
    ] = None,
    no_profile: Annotated[
        bool, typer.Option("--no-profile", help="Write the page without running the model.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a compiled model's inputs and outputs, engines, fusions and memory."""
    from graphkiln.runtime import read_description

    if (output or no_profile) and not html:
        raise RequestError("--output and --no-profile apply only to the page.", "Add --html.")
    description = read_description(model)
    if html:
        _write_page(model, description, output or Path(f"{model.stem}.html"), not no_profile)
    if as_json:
        print_json(document(model, description))
    elif not html:
        print_description(model, description, nodes)


def _write_page(model: Path, description: Description, page: Path, run: bool) -> None:
    from graphkiln.dashboard.model_page import model_page

    check_destination(page, model)
    publish(page, model_page(model, description, run))
    err.print(f"Wrote {page}", soft_wrap=True)


def count_engines(description: Description) -> dict[str, int]:
    counts = Counter(placement.engine for placement in description.gears[0].placements)
    return {"native": 0, "host": 0, "framework": 0, **counts}


def document(path: Path, description: Description) -> dict[str, Any]:
    """Describe the model. Where gears differ in a size, the top level lists the sizes."""
    gears = description.gears
    return {
        "inputs": _merged([gear.inputs for gear in gears]),
        "outputs": _merged([gear.outputs for gear in gears]),
        "target": description.target,
        "engines": count_engines(description),
        "bytes": path.stat().st_size,
        "cpu_features": description.cpu_features,
        "compiler": description.compiler,
        "source_sha256": description.source_sha256,
        "options": json.loads(description.options),
        "notes": description.notes,
        "functions": [
            {"framework": function.framework, "sources": function.sources}
            for function in description.functions
        ],
        "gears": [
            {
                "inputs": _merged([gear.inputs]),
                "outputs": _merged([gear.outputs]),
                "working_bytes": _working_bytes(gear),
                **{
                    part: [asdict(item) for item in getattr(gear, part)]
                    for part in ("dimensions", "placements", "fusions", "tasks")
                },
            }
            for gear in gears
        ],
    }


def print_description(path: Path, description: Description, every_node: bool = False) -> None:
    gear = description.gears[0]
    engines = ", ".join(f"{count} {name}" for name, count in count_engines(description).items())
    streams = len({task.stream for task in gear.tasks})
    memory = show_bytes(max(map(_working_bytes, description.gears)))
    facts = {
        "file": f"{path}, {show_bytes(path.stat().st_size)}",
        "by": f"GraphKiln {description.compiler}",
        "target": description.target,
        "source": f"sha256 {description.source_sha256}",
        "nodes": engines,
        "tasks": f"{len(gear.tasks)} on {streams} stream{'' if streams == 1 else 's'}",
        "memory": f"{memory} of working memory{' at a typical shape' if gear.dimensions else ''}",
        "free": ", ".join(map(_range, gear.dimensions)),
    }
    for name, fact in [*facts.items(), *(("note", note) for note in description.notes)]:
        if fact:
            out.print(f"{name:8}{fact}", soft_wrap=True)
    listings = [_ports(description.gears), _placements(gear, every_node), _fusions(gear)]
    for listing in [*listings, _tasks(gear)] if every_node else listings:
        if listing.row_count:
            out.print(listing)


def _merged(gears: Sequence[Sequence[Port]]) -> list[dict[str, Any]]:
    from graphkiln.runtime.dumps import is_dump

    merged = []
    for ports in zip(*gears, strict=True):
        shapes = [port.shape for port in ports if port.shape is not None]
        axes = [list(dict.fromkeys(sizes)) for sizes in zip(*shapes, strict=False)]
        shape = [sizes[0] if len(sizes) == 1 else sizes for sizes in axes] if shapes else None
        if is_dump((first := ports[0]).name):
            continue
        marks = {"optional": first.default is not None, "host_only": first.host_only}
        merged.append(
            {"name": first.name, "dtype": first.dtype, "shape": shape}
            | {mark: True for mark, is_set in marks.items() if is_set}
        )
    return merged


def _working_bytes(gear: Gear) -> int:
    ends: dict[int, int] = defaultdict(int)
    for block in gear.blocks:
        ends[block.arena] = max(ends[block.arena], block.offset + block.size)
    return sum(ends.values())


def _range(free: FreeDimension) -> str:
    from graphkiln.runtime.signature import is_unbounded

    return f"{free.name} ({free.low}..{'' if is_unbounded(free) else free.high})"


def _ports(gears: Sequence[Gear]) -> Table:
    from graphkiln.runtime.dumps import is_dump

    listing = table("", "name", "dtype", "shape" if len(gears) == 1 else "shape in each gear")
    for side in ("input", "output"):
        for ports in zip(*(getattr(gear, f"{side}s") for gear in gears), strict=True):
            shapes = dict.fromkeys(
                "?" if port.shape is None else f"[{', '.join(map(str, port.shape))}]"
                for port in ports
            )
            role = side if ports[0].default is None else "optional input"
            if not is_dump(ports[0].name):
                listing.add_row(role, ports[0].name, ports[0].dtype, " ".join(shapes))
    return listing


def _placements(gear: Gear, every_node: bool) -> Table:
    groups: dict[tuple[str, str, tuple[str, ...]], list[str]] = defaultdict(list)
    for placed in gear.placements:
        if every_node or placed.engine == "framework":
            groups[placed.engine, placed.op, placed.refusals].append(placed.node)
    listing = table("engine", "op", "nodes", "refused by cheaper engines because")
    for (engine, op, refusals), names in sorted(groups.items()):
        shown = "\n".join(names) if every_node else _some(names)
        listing.add_row(engine, op, shown, "\n".join(refusals))
    return listing


def _fusions(gear: Gear) -> Table:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for fusion in gear.fusions:
        groups[fusion.rule, fusion.refusal].append(next(iter(fusion.sources), ""))
    listing = table("fusion", "times", "outcome", "at")
    for (rule, refusal), names in sorted(groups.items()):
        outcome = f"refused: {refusal}" if refusal else "fired"
        listing.add_row(rule, str(len(names)), outcome, _some(names, 1))
    return listing


def _tasks(gear: Gear) -> Table:
    listing = table("task", "stream", "engine", "kernel", "source nodes")
    for index, task in enumerate(gear.tasks):
        row = [str(index), str(task.stream), task.engine, task.kernel, ", ".join(task.sources)]
        listing.add_row(*row)
    return listing


def _some(names: Iterable[str], most: int = _NAMES_SHOWN) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if listed[most:] else "")
