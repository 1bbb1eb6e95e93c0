"""Turning a manifest's jobs into records: sources captured, and the cache asked."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from graphkiln.pipeline import locations
from graphkiln.pipeline.fingerprint import compiler_fingerprint
from graphkiln.pipeline.sources import capture
from graphkiln.pipeline.verify.data import capture_data
from graphkiln.runtime.errors import GraphKilnError, UnreachableError
from graphkiln.store import Entry, Store, upkeep
from graphkiln.tasks.jobs import STAGE_NAMES, Failure, Job, Priority, Summary
from graphkiln.tasks.manifest import Expansion, Wanted
from graphkiln.tasks.steps import find_step, request_of

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

Progress = Callable[[int, int], object]
"""Hears how many of how many files have been read."""

# The corpus peaks at 140 to 750 MB (`python -m benchmarks.farm corpus`); shapes matter too.
_MEMORY_PER_JOB = 300 * 10**6
_MEMORY_PER_SOURCE_BYTE = 3
_TRANSFERS_AT_ONCE = 8
_PIN_SECONDS = 30 * 86400  # Reached only if the batch never ends.


def prepare_jobs(
    expansion: Expansion, store: Store, progress: Progress = lambda done, total: None
) -> list[Job]:
    """Return the jobs. Those that are cached or whose files cannot be read have ended already."""
    readers: dict[tuple[str, str], Callable[[], Entry]] = {}
    for wanted in expansion.jobs:
        readers["model", wanted.location] = partial(capture, wanted.location, store)
        if wanted.data:
            readers["data", wanted.data] = partial(_capture_data, wanted.data, store)
    waits = store.remote is not None or any(locations.is_url(place) for _, place in readers)
    files: dict[tuple[str, str], Entry | Failure] = {}
    for name, entry in zip(readers, _map(_try, readers.values(), waits), strict=True):
        files[name] = entry
        progress(len(files), len(readers))

    def prepare(index: int) -> Job:
        wanted = expansion.jobs[index]
        data = files["data", wanted.data] if wanted.data else None
        return _prepare(index, wanted, files["model", wanted.location], data, store)

    return list(_map(prepare, range(len(expansion.jobs)), store.remote is not None))


def summarise(
    batch: str, expansion: Expansion, priority: Priority | None = None, schedule: str = ""
) -> Summary:
    path, compiler = str(expansion.path), compiler_fingerprint()
    return Summary(batch, path, compiler, time.time(), priority or expansion.priority, schedule)


def pin_batch(batch: str, jobs: Sequence[Job], store: Store) -> None:
    """Keep a batch's sources and results in the store until it has ended."""
    inputs = (key for job in jobs for key in job.spec.inputs)
    results = {job.identity for job in jobs if job.identity}
    upkeep.pin(store, f"batch-{batch}", inputs, results, _PIN_SECONDS)


def _prepare(
    index: int, wanted: Wanted, source: Entry | Failure, data: Entry | Failure | None, store: Store
) -> Job:
    if isinstance(source, Failure):
        return Job(index, wanted.spec, "failed", error=source)
    if isinstance(data, Failure):
        return Job(index, wanted.spec, "failed", error=data)
    spec = replace(
        wanted.spec, source=source.key, needs=source.needs, data=data.key if data else None
    )
    job = Job(index, spec, identity=request_of(spec).cache_key)
    job.memory = _MEMORY_PER_JOB + _MEMORY_PER_SOURCE_BYTE * sum(map(store.size, source.needs))
    if step := find_step(spec, store):
        job = replace(job, **step.changes, stage=STAGE_NAMES.index("verify"))
        job.state = "succeeded" if step.last else "queued"
    return job


def _capture_data(location: str, store: Store) -> Entry:
    return Entry(capture_data(location, store))


def _try(read: Callable[[], Entry]) -> Entry | Failure:
    try:
        return read()
    except UnreachableError:
        raise
    except GraphKilnError as error:
        return Failure("source", error.message, error.hint)
    except Exception as error:  # Whatever one file does to its reader, the others are built.
        hint = "This is a fault in GraphKiln. Please report it, with the file if you can."
        return Failure("source", f"{type(error).__name__}: {error}", hint, "bug")


def _map(
    function: Callable[[_Item], _Result], items: Iterable[_Item], waits: bool
) -> Iterable[_Result]:
    """Map in threads if the work waits for a network, and in this thread if it does not."""
    if not waits:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(_TRANSFERS_AT_ONCE)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
