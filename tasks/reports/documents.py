"""The JSON documents of batches, jobs and workers, which commands and the dashboard share."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from typing import Any

from graphkiln.tasks.records.jobs import Event, Job, Summary, count_states
from graphkiln.tasks.records.queues import Worker, queue_of, why_unserved
from graphkiln.tasks.reports.failures import error_document, group_failures, in_manifest_words
from graphkiln.tasks.reports.file_names import file_of

Document = dict[str, Any]


def status_document(
    summary: Summary, jobs: Sequence[Job], workers: Sequence[Worker] | None
) -> Document:
    """Describe a batch. `workers` is None where the farm starts its own."""

    @cache
    def reason(queue: str) -> str | None:
        return None if workers is None else why_unserved(queue, workers)

    reasons = [
        reason(queue_of(summary, job)) if job.state == "queued" or job.is_suspended else None
        for job in jobs
    ]
    summary = replace(summary, counts=count_states(jobs))
    return overview_document(summary, jobs, sorted(set(filter(None, reasons))), reasons)


def overview_document(
    summary: Summary, jobs: Sequence[Job], waiting: list[str], reasons: Sequence[str | None] = ()
) -> Document:
    """Describe a batch, of which only some jobs need have been read. `reasons` are theirs."""
    return {
        **summary_document(summary),
        "waiting": waiting,
        "failures": group_failures(jobs),
        "jobs": list(map(_job_document, jobs, reasons or [None] * len(jobs))),
    }


def summary_document(summary: Summary) -> Document:
    return {
        "batch": summary.id,
        "state": summary.state,
        "manifest": summary.manifest,
        "priority": summary.priority,
        "schedule": summary.schedule or None,
        "compiler": summary.compiler[:12],
        "submitted": timestamp(summary.submitted),
        "finished": timestamp(summary.finished),
        "counts": {"total": summary.total, **summary.counts},
    }


def to_json(document: Mapping[str, Any]) -> str:
    """Write a document with one job on each line. `indent` is ten times slower on large ones."""
    head = json.dumps({**document, "jobs": []}, indent=2)
    # Quotes within a text are escaped, so this matches only where a job starts.
    jobs = json.dumps(document["jobs"])[1:-1].replace(', {"model": ', ',\n    {"model": ')
    return head.replace('\n  "jobs": []', f'\n  "jobs": [\n    {jobs}\n  ]', 1) + "\n"


def event_document(event: Event) -> Document:
    return {**vars(event), "time": timestamp(event.time, "milliseconds")}


def worker_document(worker: Worker) -> Document:
    return {**vars(worker), "compiler": worker.compiler[:12], "started": timestamp(worker.started)}


def timestamp(seconds: float | None, precision: str = "seconds") -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec=precision)


def _job_document(job: Job, waiting: str | None) -> Document:
    spec, artefact = job.spec, job.artefact
    return {
        "model": spec.model,
        "profile": spec.profile,
        "precision": spec.precision,
        "target": spec.target,
        "state": job.state,
        "cached": job.cached,
        "verified": job.verified,
        "error": job.error and error_document(job.error),
        "index": job.index,
        "source": spec.location,
        "source_sha256": spec.source_sha256 or None,
        "revision": spec.revision,
        "stage": job.stage_name if job.state in ("queued", "running") else None,
        "waiting": waiting,
        "trials": {"done": job.trials_done, "asked": job.trials_asked}
        if job.trials_asked
        else None,
        "file": artefact and file_of(spec),
        "sha256": artefact,
        "bytes": artefact and job.size,
        "difference": job.difference,
        "tolerance": spec.tolerance if job.tolerance is None else job.tolerance,
        "metric": spec.metric,
        "measured_on": job.measured_on or None,
        "unverified": in_manifest_words(job.unverified) or None,
        "plan": job.plan,
        "choices": job.choices,
        "speed": job.speed,
        "unmeasured": job.unmeasured or None,
        "comparison": job.comparison,
        "attempts": job.attempts,
        "worker": job.worker,
        "seconds": job.started and job.finished and round(job.finished - job.started, 3),
    }
