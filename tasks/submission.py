"""Turning a manifest's jobs into records: sources captured, and the cache asked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from graphkiln.pipeline.bank import Snapshots
from graphkiln.pipeline.captures import Captured, capture_all
from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.pipeline.formats.conversions import latest_conversion
from graphkiln.pipeline.formats.extras import installed_extras
from graphkiln.pipeline.formats.sources import load_source
from graphkiln.pipeline.readers.reading import Progress
from graphkiln.pipeline.request.request import Request
from graphkiln.pipeline.stages import extras_by_stage, route
from graphkiln.runtime.errors import GraphKilnError
from graphkiln.store import Store
from graphkiln.store.streaming import map_in_threads
from graphkiln.store.urls import redact
from graphkiln.tasks.execution import StageResult, find_cached, request_of
from graphkiln.tasks.manifest.expansion import Expansion
from graphkiln.tasks.records.jobs import Failure, Job, Spec
from graphkiln.tasks.records.queues import Worker

# The corpus peaks at 140 to 750 MB (`python -m benchmarks.farm corpus`); shapes matter too.
_MEMORY_PER_JOB = 300 * 10**6
_MEMORY_PER_SOURCE_BYTE = 3
_MEMORY_PER_FRAMEWORK = 500 * 10**6  # PyTorch or TensorFlow, with its exporter imported.
_TRANSFERS_AT_ONCE = 8  # Where the work waits for a network.

_Exporters = Sequence[Mapping[str, str]]
"""For each machine that may convert, the versions in each extra that it has."""


def prepare_jobs(
    expansion: Expansion,
    store: Store,
    progress: Progress = lambda done, total: None,
    workers: Sequence[Worker] | None = None,
) -> list[Job]:
    """Return the jobs. Those that are cached or whose files cannot be read have ended already.

    What was timed counts as cached if one of `workers` has that kind of CPU, or with None if we do.
    A conversion counts unless those of them that have its exporter all have other versions.
    """
    cpus = [cpu_kind()] if workers is None else sorted({one.cpu for one in workers if one.cpu})
    exporters = [installed_extras()] if workers is None else [one.exporters for one in workers]
    inputs = dict.fromkeys(wanted.inputs for wanted in expansion.jobs)
    waits = store.remote is not None or any(files.are_remote for files in inputs)
    each = partial(map_in_threads, threads=_TRANSFERS_AT_ONCE if waits else 1)
    captures = capture_all(inputs, store, each, progress)

    snapshots = Snapshots(store)

    def prepare(index: int) -> Job:
        wanted = expansion.jobs[index]
        captured = captures[wanted.inputs]
        if isinstance(captured, Exception):
            return Job(index, wanted.spec, "failed", error=_failure(captured))
        options = wanted.spec.options
        bank = snapshots.take(options, _kinds_for(options["target"], workers))
        return _prepare(index, replace(wanted.spec, bank=bank), captured, store, cpus, exporters)

    threads = _TRANSFERS_AT_ONCE if store.remote else 1
    return list(map_in_threads(prepare, range(len(expansion.jobs)), threads))


def _kinds_for(target: str, workers: Sequence[Worker] | None) -> list[str]:
    """Return the kinds of CPU whose tuning may serve a target: the workers', or else our own."""
    if workers:
        return sorted({one.cpu for one in workers if one.cpu and target in one.targets})
    return [cpu_kind()]


def _prepare(
    index: int, spec: Spec, captured: Captured, store: Store, cpus: list[str], exporters: _Exporters
) -> Job:
    source = captured.source
    spec = replace(
        spec,
        options=captured.complete(spec.options),
        source=source.key,
        needs=(*source.needs, *captured.samples.values()),
        data=captured.data,
        source_sha256=captured.sha256,
        revision=captured.revision,
        mode=captured.mode,
        extra=captured.extra,
    )
    request = request_of(spec)
    job = Job(index, spec, stages=route(request), identity=request.identity)
    job.memory = _MEMORY_PER_JOB + _MEMORY_PER_SOURCE_BYTE * sum(map(store.size, source.needs))
    if spec.extra:
        job.extras, job.memory = extras_by_stage(request), job.memory + _MEMORY_PER_FRAMEWORK
        if _needs_converting(spec, store, exporters):
            return job
    job.cpu, found = _find_furthest(request, store, cpus)
    if found:
        vars(job).update(found.changes, stage=job.stages.index(found.skips_to or job.stages[-1]))
        job.state = "succeeded" if found.last else "queued"
    return job


def _needs_converting(spec: Spec, store: Store, exporters: _Exporters) -> bool:
    latest = latest_conversion(spec.source, store)
    at_hand = {each[spec.extra] for each in exporters if spec.extra in each}
    return not latest or bool(
        at_hand and load_source(latest, store).framework_version not in at_hand
    )


def _find_furthest(
    request: Request, store: Store, cpus: list[str]
) -> tuple[str | None, StageResult | None]:
    """Return as much of a job as the cache holds, with the kind of CPU if that matters."""
    partly = None
    for cpu in cpus if request.is_timed or request.measure else ():
        if found := find_cached(replace(request, cpu=cpu), store):
            if found.last:
                return cpu, found
            partly = partly or (cpu, found)
    return partly if partly and request.is_timed else (None, find_cached(request, store))


def _failure(error: Exception) -> Failure:
    if isinstance(error, GraphKilnError):
        return Failure("source", error.message, error.hint)
    hint = "This is a fault in GraphKiln. Please report it, with the file if you can."
    return Failure("source", redact(f"{type(error).__name__}: {error}"), hint, "bug")
