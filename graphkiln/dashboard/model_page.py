"""One self-contained page about a compiled model."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from graphkiln.dashboard.rendering import render
from graphkiln.pipeline.measure.bench import choose_inputs
from graphkiln.pipeline.measure.profile import Profile, profile_model
from graphkiln.runtime import load
from graphkiln.runtime.description import Block, Description, Gear
from graphkiln.runtime.errors import GraphKilnError
from graphkiln.runtime.signature import show_shapes


@dataclass(frozen=True)
class Box:
    """A block's place in the picture, in per cent."""

    block: Block
    left: float
    top: float
    width: float
    height: float


@dataclass(frozen=True)
class Plan:
    size: int
    boxes: Sequence[Box]


def model_page(path: Path, description: Description, run: bool) -> bytes:
    """With `run`, the model is run on generated inputs for its profile, if it can be."""
    gear = description.gears[0]
    profile, conditions = _profile(path) if run else (None, "No profile was asked for.")
    return render(
        "model",
        name=path.name,
        size=path.stat().st_size,
        description=description,
        gear=gear,
        placements=_group(((p.engine, p.op, p.refusals), p.node) for p in gear.placements),
        fusions=_group(((f.rule, f.refusal), "".join(f.sources[:1])) for f in gear.fusions),
        plan=_draw_plan(gear),
        profile=profile,
        conditions=conditions,
    )


def _group(pairs: Iterable[tuple[Any, str]]) -> list[tuple[Any, list[str]]]:
    groups = defaultdict(list)
    for key, name in pairs:
        groups[key].append(name)
    return sorted(groups.items())


def _draw_plan(gear: Gear) -> Plan:
    """Draw the arenas one above another."""
    sizes: Counter[int] = Counter()
    for block in gear.blocks:
        sizes[block.arena] = max(sizes[block.arena], block.offset + block.size)
    floors = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    across, up = 100 / max(len(gear.tasks), 1), 100 / max(sizes.total(), 1)
    boxes = [
        Box(
            block,
            left=round(block.first_task * across, 3),
            top=round(100 - (floors[block.arena] + block.offset + block.size) * up, 3),
            width=round((block.last_task - block.first_task + 1) * across, 3),
            height=round(block.size * up, 3),
        )
        for block in gear.blocks
    ]
    return Plan(sizes.total(), boxes)


def _profile(path: Path) -> tuple[Profile | None, str]:
    """Return the profile and how it was taken, or why there is none."""
    try:
        with load(path) as model:
            feeds = choose_inputs(model, {}, {})
            profile, ports = profile_model(model, feeds), model.description.gears[0].inputs
    except GraphKilnError as error:
        return None, error.message
    shapes = show_shapes(ports, [getattr(feeds.get(port.name), "shape", None) for port in ports])
    threads = f"{model.threads} thread{'s' * (model.threads > 1)}"
    return profile, f"on {threads} of the machine that made this page, with {shapes or 'no inputs'}"
