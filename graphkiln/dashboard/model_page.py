"""One self-contained page about a compiled model."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphkiln.dashboard.memory_plan import MemoryPlan, draw_plan
from graphkiln.dashboard.rendering import render
from graphkiln.pipeline.measure.bench import inputs_for_gear
from graphkiln.pipeline.measure.profile import Profile, profile_model
from graphkiln.runtime import Model, load
from graphkiln.runtime.description import Description, Gear
from graphkiln.runtime.errors import GraphKilnError
from graphkiln.runtime.signature import show_gear, show_shapes

_PROFILE_SECONDS = 1.0  # For all gears together.

_Groups = list[tuple[Any, list[str]]]


@dataclass(frozen=True)
class Measurement:
    profile: Profile | None
    conditions: str  # How it was taken, or why there is none.


@dataclass(frozen=True)
class GearSection:
    gear: Gear
    shapes: str
    placements: _Groups
    fusions: _Groups
    plan: MemoryPlan
    measurement: Measurement


def model_page(path: Path, description: Description, run: bool) -> bytes:
    """With `run`, each gear is run on generated inputs for its profile, if it can be."""
    gears = description.gears
    unasked = [Measurement(None, "No profile was asked for.")] * len(gears)
    return render(
        "model",
        name=path.name,
        size=path.stat().st_size,
        description=description,
        sections=list(map(_section, gears, _measure_all(path, len(gears)) if run else unasked)),
    )


def _section(gear: Gear, measurement: Measurement) -> GearSection:
    return GearSection(
        gear,
        show_gear(gear),
        placements=_group(((p.engine, p.op, p.refusals), p.node) for p in gear.placements),
        fusions=_group(((f.rule, f.refusal), "".join(f.sources[:1])) for f in gear.fusions),
        plan=draw_plan(gear),
        measurement=measurement,
    )


def _group(pairs: Iterable[tuple[Any, str]]) -> _Groups:
    groups = defaultdict(list)
    for key, name in pairs:
        groups[key].append(name)
    return sorted(groups.items())


def _measure_all(path: Path, gears: int) -> list[Measurement]:
    try:
        model = load(path)
    except GraphKilnError as error:
        return [Measurement(None, error.message)] * gears
    with model:
        return [_measure(model, gear, _PROFILE_SECONDS / gears) for gear in model.description.gears]


def _measure(model: Model, gear: Gear, seconds: float) -> Measurement:
    try:
        feeds = inputs_for_gear(model, gear, {}, {})
        profile = profile_model(model, feeds, seconds)
    except GraphKilnError as error:
        return Measurement(None, error.message)
    if profile.gear is not gear:
        return Measurement(None, "An earlier gear takes the inputs that were made for this one.")
    shapes = [getattr(feeds.get(port.name), "shape", None) for port in gear.inputs]
    inputs = show_shapes(gear.inputs, shapes) or "no inputs"
    threads = f"{model.threads} thread{'s' * (model.threads > 1)}"
    return Measurement(profile, f"on {threads} of the machine that made this page, with {inputs}")
