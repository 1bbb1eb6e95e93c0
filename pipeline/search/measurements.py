"""The trials of a search: all its heavy work. `Lab` asks for them.

Each builds the variants that it runs, through the stages' cache. So a trial that only builds is
just a way to do that side by side.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphkiln.pipeline.build.stage import build
from graphkiln.pipeline.fingerprint import cache_key, remember
from graphkiln.pipeline.formats.reference import Arrays
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.fusion.stage import fuse
from graphkiln.pipeline.graph.codec import load_program, save_program
from graphkiln.pipeline.graph.model import Program
from graphkiln.pipeline.inference.sweep import sweep
from graphkiln.pipeline.measure.timing import profile_in_turns
from graphkiln.pipeline.option_files import read_samples
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.placement.stage import place
from graphkiln.pipeline.preprocess.stage import preprocess
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.request import Request, RunUntil
from graphkiln.pipeline.search import calibration
from graphkiln.pipeline.search.cases import Cases, Part, Score
from graphkiln.pipeline.search.exact import remembering
from graphkiln.pipeline.search.probe import add_switches, switch_feeds
from graphkiln.pipeline.search.variants import Json, request_of
from graphkiln.pipeline.verify.compare import difference
from graphkiln.pipeline.verify.samples import Samples, find_port
from graphkiln.runtime import Model, load
from graphkiln.runtime.arrays import find_dtype
from graphkiln.runtime.description import Gear
from graphkiln.runtime.errors import RequestError, VerificationError
from graphkiln.store import Entry, Key, Store

_RACE_SECONDS = 1.0


def passes(store: Store, run_until: RunUntil, variant: Json) -> bool:
    """Build and verify. The stages that follow the search then find both in the cache."""
    try:
        run_until("verify", request_of(variant, store), store)
    except VerificationError:
        return False
    return True


def build_variant(store: Store, run_until: RunUntil, variant: Json) -> None:
    run_until("build", request_of(variant, store), store)


def survey_data(store: Store, run_until: RunUntil, wide: Json, by_row: bool) -> Json:
    """Say how the data can be cut, and whether the model gives the same answer twice."""
    request = request_of(wide, store)
    with _load(run_until("build", request, store), store) as model:
        gears, data = model.description.gears, Part().read(request, store)
        inputs, rows, step = Samples(data, gears, calibrated=by_row).layout()
        cases = Cases(request, gears, model.run, store)
        feeds = next(cases.of(Part(inputs, range(step)).read(request, store), by_row)).feeds
        first, second = cases.run(feeds), cases.run(feeds)
    is_random = any(difference(first[name], second[name]).error for name in first)
    firsts = _first_equals([data[name] for name in inputs])
    return {"inputs": inputs, "rows": rows, "step": step, "firsts": firsts, "is_random": is_random}


def _first_equals(arrays: list[Any]) -> list[int]:
    """Return for each row the first one that equals it in all the arrays."""
    seen: dict[tuple[bytes, ...], int] = {}
    rows = enumerate(zip(*arrays, strict=True))
    return [seen.setdefault(tuple(map(_digest, row)), number) for number, row in rows]


def _digest(row: Any) -> bytes:
    array = np.asarray(row)
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return hashlib.sha256(content).digest()


def calibrate(
    store: Store, run_until: RunUntil, wide: Json, names: list[str], part: Any, files: Json
) -> Key:
    """Store the `activation_ranges` of these nodes, which hold for every target."""
    request = request_of(wide, store)
    options = parse_options(request.options)
    models: list[Model] = []

    def build_program(program: Program) -> Callable[[Arrays], Arrays]:
        for gear in program.gears:
            sweep(gear.graph, find_format(program.format).open_framework(options), options, store)
        key = _finish(save_program(program, store).key, options, store)
        models.append(stack.enter_context(_load(key, store)))
        return Cases(request, (), models[0].run, store).run

    def feeds() -> Iterator[Arrays]:  # They are read once the model is built.
        gears = models[0].description.gears
        with_files = Options.model_validate({**request.options, "calibration": files})
        data = _read_raw(with_files, gears, store) or Part(*part).read(request, store)
        for case in Cases(request, gears, models[0].run, store).of(data, by_row=True):
            yield case.feeds

    with ExitStack() as stack:
        program = load_program(run_until("preprocess", request, store), store)
        ranges = calibration.calibrate(program, names, build_program, feeds())
    return store.put(json.dumps(ranges).encode())


def measure_errors(
    store: Store,
    run_until: RunUntil,
    wide: Json,
    variants: list[Json],
    part: Any,
    by_row: bool,
    every_size: bool,
) -> list[Json]:
    """Score each variant against the wide one, whose outputs then wait in the store."""
    request = request_of(wide, store)
    scores = [Score(request.metric) for _ in variants]
    with ExitStack() as stack:
        exact, *models = _load_all([wide, *variants], store, run_until, stack)
        key = cache_key("exact", wide, part, by_row, every_size)
        run = stack.enter_context(remembering(exact.run, key, store))
        cases = Cases(request, exact.description.gears, run, store)
        for case in cases.of(Part(*part).read(request, store), by_row, every_size):
            cases.compare(case, [model.run for model in models], scores)
    return [score.as_json() for score in scores]


def time_variants(
    store: Store, run_until: RunUntil, wide: Json, variants: list[Json], part: Any
) -> list[list[tuple[Sequence[str], float]]]:
    """Return for each variant its tasks' source nodes and milliseconds, taking turns."""
    request = request_of(wide, store)
    with ExitStack() as stack:
        models = _load_all(variants, store, run_until, stack)
        cases = Cases(request, models[0].description.gears, models[0].run, store)
        feeds = next(cases.of(Part(*part).read(request, store), by_row=True)).feeds
        profiles = profile_in_turns(models, feeds, _RACE_SECONDS)
    return [
        [(task.sources, float(1e3 * s)) for task, s in zip(p.gear.tasks, p.seconds(), strict=True)]
        for p in profiles
    ]


def build_probe(store: Store, run_until: RunUntil, variant: Json) -> None:
    _probe(request_of(variant, store), store)


def measure_alone(
    store: Store,
    run_until: RunUntil,
    variant: Json,
    layers: list[list[str]],
    part: Any,
    by_row: bool,
) -> list[float]:
    """Return the error when one layer is as narrow as in the variant, and all others are wide."""
    request = request_of(variant, store)
    names = list(request.options["node_precisions"])
    # A changed winner is too rare to rank by.
    scores = [Score("cosine" if request.metric == "cosine" else "max") for _ in layers]
    with _load(_probe(request, store), store) as model:

        def run(narrow: Sequence[str], feeds: Arrays) -> Arrays:
            return model.run(feeds | switch_feeds(names, narrow))

        switches = switch_feeds(names, ())
        gears = [
            replace(gear, inputs=tuple(port for port in gear.inputs if port.name not in switches))
            for gear in model.description.gears
        ]
        cases = Cases(request, gears, partial(run, ()), store)
        for case in cases.of(Part(*part).read(request, store), by_row):
            cases.compare(case, [partial(run, layer) for layer in layers], scores)
    return [score.worst for score in scores]


def _probe(request: Request, store: Store) -> Key:
    key = cache_key("probe", request.source, request.options)
    if entry := store.lookup(key):
        return entry.key
    options = parse_options(request.options)
    switched = partial(add_switches, list(request.options["node_precisions"]))
    probe = _finish(preprocess(request.source, options, store, switched).key, options, store)
    remember(key, Entry(probe), store)
    return probe


def _finish(program: Key, options: Options, store: Store) -> Key:
    for stage in (place, fuse, build):
        program = stage(program, options, store).key
    return program


def _load(artefact: Key, store: Store) -> Model:
    return load(store.path(artefact), threads=1, mapped=True)


def _load_all(
    variants: Sequence[Json], store: Store, run_until: RunUntil, stack: ExitStack
) -> list[Model]:
    artefacts = (run_until("build", request_of(variant, store), store) for variant in variants)
    return [stack.enter_context(_load(artefact, store)) for artefact in artefacts]


def _read_raw(options: Options, gears: Sequence[Gear], store: Store) -> Arrays:
    """Read ATC's calibration files, each of which holds whole samples with no header."""
    data = {}
    for name, raw in options.calibration.items():
        dtype = find_dtype(find_port(name, gears).dtype)
        content = read_samples(raw.path, options, store)
        try:
            samples = np.frombuffer(content, dtype).reshape(-1, *raw.shape)
            data[name] = np.concatenate(samples)
        except ValueError as error:
            raise RequestError(
                f"The calibration data for {name!r} in {raw.path} cannot be read: {error}.",
                f"It must hold whole {dtype} arrays of shape {raw.shape}, with no header.",
            ) from None
    return data
