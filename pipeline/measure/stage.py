"""The measure stage: the built model's speed, beside that of its source's own runtime."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.reference import Arrays
from graphkiln.pipeline.formats.sources import load_source
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.measure.bench import choose_inputs, inputs_for_gear, source_feeds
from graphkiln.pipeline.measure.timing import race
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.request import Findings, Request, RunUntil
from graphkiln.pipeline.trials import Trial, Trials
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.data import decode_arrays
from graphkiln.pipeline.verify.samples import Samples
from graphkiln.runtime import Model, load, read_description
from graphkiln.runtime.description import Gear
from graphkiln.runtime.errors import ModelError, RequestError
from graphkiln.runtime.model import keep_dumps_as_outputs
from graphkiln.runtime.signature import is_loose
from graphkiln.store import Key, Store

_THREADS = 1  # A trial has one core.


def measure(
    artefact: Key, request: Request, store: Store, run_until: RunUntil, trials: Trials
) -> Findings:
    """Return `speed`, or else in `unmeasured` why there is none. A build is good either way."""
    if not trials.cpu:
        return {"unmeasured": no_cpu_for(artefact, store)}
    arguments = {"artefact": artefact, "source": request.source, "data": request.data}
    [result] = trials.run([trial := Trial(f"{__name__}:time_model", arguments, timed=True)])
    if result.error:
        return {"unmeasured": result.error.message.rstrip(".")}
    if result.value["lacks_runtime"]:  # Another worker may have it.
        trials.mark_poor(trial)
    ms, source_ms = result.value["ms"], result.value["source_ms"]
    speed = {
        "ms": rounded(ms),
        "source_ms": source_ms and rounded(source_ms),
        "speedup": source_ms and rounded(source_ms / ms),
        "threads": _THREADS,
        "cpu": trials.cpu,
        "inputs": result.value["inputs"],
    }
    return {"speed": speed}


def no_cpu_for(artefact: Key, store: Store) -> str:
    return f"no CPU at hand runs {read_description(store.path(artefact)).target}"


def time_model(
    store: Store, run_until: RunUntil, artefact: Key, source: Key, data: Key | None
) -> dict[str, Any]:
    """Time a model and its source in turns."""
    with ExitStack() as stack:
        model = load_for_timing(store.path(artefact), stack)
        feeds = choose_feeds(model, decode_arrays(store.get(data)) if data else {})
        runs: dict[str, Callable[[], object]] = {"ms": partial(model.run, feeds)}
        found: dict[str, Any] = {"source_ms": None, "lacks_runtime": False}
        try:
            runs["source_ms"] = _source_run(load_source(source, store), model, feeds, store, stack)
        except (RequestError, ModelError) as error:  # Its runtime is missing, or cannot run it.
            found["lacks_runtime"] = isinstance(error.__context__, ImportError)
        times = {name: 1e3 * timing.p50 for name, timing in race(runs, seconds=0).items()}
    return {**found, **times, "inputs": inputs.describe_briefly(feeds)}


def load_for_timing(path: Path, stack: ExitStack) -> Model:
    model = stack.enter_context(load(path, threads=_THREADS))
    keep_dumps_as_outputs(model)
    return model


def choose_feeds(model: Model, data: Arrays) -> Arrays:
    """Return the data's first batch, or else the inputs that `graphkiln bench` would make."""
    for gear, batch in _first_batches(model, data):
        if batch:
            return _completed(model, gear, batch)
    return choose_inputs(model, {}, {})


def feeds_of_each_gear(model: Model, data: Arrays) -> list[Arrays]:
    """Return for each gear that was asked for the data's first batch, or generated inputs."""
    batches = _first_batches(model, data)
    return [_completed(model, gear, batch) for gear, batch in batches if not is_loose(gear)]


def _first_batches(model: Model, data: Arrays) -> Iterator[tuple[Gear, Arrays]]:
    gears = model.description.gears
    samples = Samples(data, gears, Options.from_record(model.description.options).calibrate)
    for gear in gears:
        yield gear, next((batch.arrays for batch in samples.batches(gear)), {})


def _completed(model: Model, gear: Gear, batch: Arrays) -> Arrays:
    return inputs_for_gear(model, gear, batch, inputs.sizes_from(gear, batch) or {})


def _source_run(
    source: Source, model: Model, feeds: Arrays, store: Store, stack: ExitStack
) -> Callable[[], object]:
    options = Options.from_record(model.description.options)
    if options.images or options.input_types:
        feeds = source_feeds(feeds, source, options, store)
    opening = find_format(source.format).open_rival(
        source, store, None, model.description, _THREADS
    )
    run = partial(stack.enter_context(opening).load(), feeds)
    run()
    return run


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
