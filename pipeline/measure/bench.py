"""A compiled model beside its source in the source's usual runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.reference import Arrays, ReferenceFailure, Survey
from graphkiln.pipeline.formats.table import read_signature
from graphkiln.pipeline.measure.contestants import (
    Contestant,
    Start,
    measure_start,
)
from graphkiln.pipeline.measure.timing import Timing, race
from graphkiln.pipeline.request.faults import suggest
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.shapes import gear_sizes
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.boundary import Boundary
from graphkiln.runtime.description import Description, Gear
from graphkiln.runtime.errors import InputError, RequestError
from graphkiln.runtime.model import Model
from graphkiln.runtime.signature import choose_gear, is_loose, with_full_names
from graphkiln.store import Store


@dataclass(frozen=True)
class Result:
    name: str
    timing: Timing
    start: Start


def compare(entries: Sequence[tuple[Contestant, Arrays]], seconds: float) -> list[Result]:
    """Time each contestant on its own inputs."""
    starts = [measure_start(contestant, feeds) for contestant, feeds in entries]
    timings = race({each.name: partial(each.load(), feeds) for each, feeds in entries}, seconds)
    return [Result(*timed, start) for timed, start in zip(timings.items(), starts, strict=True)]


def source_feeds(feeds: Arrays, source: Source, options: Options, store: Store) -> Arrays:
    """Convert a compiled model's inputs as the options `images` and `input_types` make it do."""
    try:
        boundary = Boundary(read_signature(source, store, options), options, Survey())
        return boundary.source_feeds(feeds)
    except ReferenceFailure as failure:
        raise RequestError(
            f"The inputs cannot be converted as `images` or `input_types` asks: {failure}.",
            hint="Check that it is this model's source, or leave out --against.",
        ) from None


def choose_inputs(model: Model, data: Arrays, sizes: Mapping[str, int]) -> Arrays:
    """Complete the user's arrays, with these sizes of dimensions, to inputs that run."""
    gears, sizes = _select_gears(model.description, sizes)
    data = dict(with_full_names(data, gears[0].inputs))
    _check_data(gears, data)
    gear = next(gear for gear in gears if inputs.sizes_from(gear, data) is not None)
    known = {**sizes, **(inputs.sizes_from(gear, data) or {})}
    if clashes := [name for name in sizes if sizes[name] != known[name]]:
        raise RequestError(
            f"The data gives {clashes[0]!r} the size {known[clashes[0]]}.", "Leave out its --dim."
        )
    return inputs_for_gear(model, gear, data, known)


def inputs_for_gear(model: Model, gear: Gear, data: Arrays, known: Mapping[str, int]) -> Arrays:
    """Try sizes and styles of values for what is not given, until the model takes them."""
    refusals = []
    for guess in inputs.guess_sizes(gear):
        for style in inputs.STYLES:
            feeds = inputs.make_feeds(gear.inputs, {**guess, **known}, style, Survey(), data)
            try:
                model.run(feeds)
            except InputError as refusal:
                refusals.append(refusal)
            else:
                return feeds
    raise InputError(refusals[0].message, "Give inputs that the model takes, with --data or --dim.")


def _select_gears(
    description: Description, sizes: Mapping[str, int]
) -> tuple[Sequence[Gear], Mapping[str, int]]:
    """Return the gears that have these sizes, and the sizes that are left for free dimensions."""
    asked_for = [gear for gear in description.gears if not is_loose(gear)]
    free = [dimension.name for dimension in asked_for[0].dimensions]
    if not (wanted := {name: size for name, size in sizes.items() if name not in free}):
        return description.gears, sizes
    fixed = list(gear_sizes(Options.from_record(description.options)))
    if unknown := [name for name in wanted if name not in fixed[0]]:
        names = [*free, *fixed[0]]
        hint = suggest(unknown[0], names) if names else "Its input shapes are fixed: leave it out."
        raise RequestError(f"The model has no free dimension {unknown[0]!r}.", hint)
    pairs = zip(asked_for, fixed, strict=True)
    if not (gears := [gear for gear, own in pairs if wanted.items() <= own.items()]):
        asked, *offered = (" ".join(f"{n}={own[n]}" for n in wanted) for own in [wanted, *fixed])
        hint = f"It was compiled for {', '.join(dict.fromkeys(offered))}."
        raise RequestError(f"The model has no gear with {asked}.", hint)
    return gears, {name: size for name, size in sizes.items() if name in free}


def _check_data(gears: Sequence[Gear], data: Arrays) -> None:
    ports = [port.name for port in gears[0].inputs]
    if unknown := [name for name in data if name not in ports]:
        message = f"The data holds {unknown[0]!r}, which is no input."
        raise RequestError(message, suggest(unknown[0], ports))
    choose_gear(gears, [data[name].shape if name in data else None for name in ports])
