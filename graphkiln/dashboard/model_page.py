"""One self-contained page about a compiled model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphkiln.dashboard.gears import Groups, MemoryPlan, draw_plan, fusion_groups, placement_groups
from graphkiln.dashboard.plans import outcome, plot_plans, read_report
from graphkiln.dashboard.rendering import render
from graphkiln.pipeline.measure.bench import inputs_for_gear
from graphkiln.pipeline.measure.profile import Profile, profile_model
from graphkiln.runtime import Model, load
from graphkiln.runtime.description import Description, Gear
from graphkiln.runtime.errors import GraphKilnError
from graphkiln.runtime.signature import show_gear, show_shapes

_PROFILE_SECONDS = 1.0  # For all gears together.


@dataclass(frozen=True)
class Measurement:
    profile: Profile | None
    conditions: str  # How it was taken, or why there is none.


@dataclass(frozen=True)
class GearSection:
    gear: Gear
    shapes: str
    placements: Groups
    fusions: Groups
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
        search=_search(description),
        sections=list(map(_section, gears, _measure_all(path, len(gears)) if run else unasked)),
    )


def _search(description: Description) -> dict[str, Any] | None:
    report = read_report(description)
    if report is None or not report.plans:
        return None
    return {
        "report": report,
        "plot": plot_plans(report, description.tolerance),
        "outcomes": [outcome(report, number + 1) for number in range(len(report.plans))],
        "metric": description.metric or "max",
    }


def _section(gear: Gear, measurement: Measurement) -> GearSection:
    return GearSection(
        gear,
        show_gear(gear),
        placements=placement_groups(gear),
        fusions=fusion_groups(gear),
        plan=draw_plan(gear),
        measurement=measurement,
    )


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
