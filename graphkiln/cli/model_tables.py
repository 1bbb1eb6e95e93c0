"""A compiled model's description as tables."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.table import Table

from graphkiln.cli.model_document import count_engines
from graphkiln.cli.output import lines, out, some, table
from graphkiln.cli.plan_tables import print_report
from graphkiln.dashboard.gears import arena_sizes, fusion_groups, placement_groups
from graphkiln.dashboard.plans import read_report
from graphkiln.pipeline.graph.dims import typical_within
from graphkiln.runtime.description import FRAMEWORK, Description, FreeDimension, Gear
from graphkiln.runtime.dumps import is_dump
from graphkiln.runtime.signature import is_unbounded, show_shape
from graphkiln.runtime.text import one_line
from graphkiln.tasks.units import show_bytes

_NAMES_SHOWN = 3


def print_description(path: Path, description: Description, every_node: bool = False) -> None:
    gear = description.gears[0]
    engines = ", ".join(f"{count} {name}" for name, count in count_engines(description).items())
    streams = len({task.stream for task in gear.tasks})
    memory = show_bytes(max(arena_sizes(each).total() for each in description.gears))
    sizes = ", ".join(f"{d.name}={typical_within(d.low, d.high)}" for d in gear.dimensions)
    tuned = json.loads(description.options).get("kernel_choices", {})
    facts = {
        "file": f"{path}, {show_bytes(path.stat().st_size)}",
        "by": f"GraphKiln {description.compiler}",
        "target": description.target,
        "source": f"sha256 {description.source_sha256}",
        "error": _accepted_error(description),
        "nodes": engines,
        "tuned": f"{len(tuned)} problem{'s' * (len(tuned) > 1)}" if tuned else "",
        "tasks": f"{len(gear.tasks)} on {streams} stream{'' if streams == 1 else 's'}",
        "memory": f"{memory} of working memory{f' at {sizes}' if sizes else ''}",
        "free": ", ".join(map(_range, gear.dimensions)),
    }
    for name, fact in [*facts.items(), *(("note", note) for note in description.notes)]:
        if fact:
            out.print(f"{name:8}{one_line(fact)}", soft_wrap=True)
    listings = [_ports(description.gears), _placements(gear, every_node), _fusions(gear)]
    for listing in [*listings, _choices(tuned), _tasks(gear)] if every_node else listings:
        if listing.row_count:
            out.print(listing)
    if report := read_report(description):
        print_report(report, description.tolerance, every_node)


def _accepted_error(description: Description) -> str:
    if description.tolerance is None:
        return ""
    return f"tolerance {description.tolerance:g} in {description.metric or 'max'}"


def _range(free: FreeDimension) -> str:
    return f"{free.name} ({free.low}..{'' if is_unbounded(free) else free.high})"


def _ports(gears: Sequence[Gear]) -> Table:
    listing = table("", "name", "dtype", "shape" if len(gears) == 1 else "shape in each gear")
    for side in ("input", "output"):
        for ports in zip(*(getattr(gear, f"{side}s") for gear in gears), strict=True):
            shapes = dict.fromkeys(
                "?" if port.shape is None else show_shape(port.shape) for port in ports
            )
            role = side if ports[0].default is None else "optional input"
            if not is_dump(ports[0].name):
                listing.add_row(role, ports[0].name, ports[0].dtype, " ".join(shapes))
    return listing


def _placements(gear: Gear, every_node: bool) -> Table:
    listing = table("engine", "op", "nodes", "refused by cheaper engines because")
    for (engine, op, refusals), names in placement_groups(gear):
        if every_node or engine == FRAMEWORK:
            shown = lines(names) if every_node else some(names, _NAMES_SHOWN)
            listing.add_row(engine, op, shown, lines(refusals))
    return listing


def _fusions(gear: Gear) -> Table:
    listing = table("fusion", "times", "outcome", "at")
    for (rule, refusal), names in fusion_groups(gear):
        outcome = f"refused: {refusal}" if refusal else "fired"
        listing.add_row(rule, str(len(names)), outcome, some(names, 1))
    return listing


def _choices(tuned: Mapping[str, str]) -> Table:
    listing = table("tuned choice", "problem")
    for problem, choice in tuned.items():
        listing.add_row(one_line(choice), one_line(problem))
    return listing


def _tasks(gear: Gear) -> Table:
    listing = table("task", "stream", "engine", "kernel", "source nodes")
    for index, task in enumerate(gear.tasks):
        row = [str(index), str(task.stream), task.engine, task.kernel, ", ".join(task.sources)]
        listing.add_row(*row)
    return listing
