"""What submitting a manifest would build, and why."""

from collections.abc import Sequence
from typing import Any

from graphkiln.pipeline import lookups, stages
from graphkiln.pipeline.fingerprint import compiler_fingerprint
from graphkiln.store import Store
from graphkiln.tasks.execution import request_of, run_work
from graphkiln.tasks.manifest.expansion import Expansion
from graphkiln.tasks.records.files import FileRecords
from graphkiln.tasks.records.jobs import Failure, Job, Summary, Work
from graphkiln.tasks.records.ledger import RedisLedger
from graphkiln.tasks.reports.comparison import changed_inputs

_BATCHES_SEARCHED = 1000


def plan_document(
    expansion: Expansion, jobs: Sequence[Job], store: Store, records: RedisLedger | FileRecords
) -> dict[str, Any]:
    """Compare prepared jobs with the cache, and with the manifest's last batch."""
    manifest, batches = str(expansion.path), records.batches(_BATCHES_SEARCHED)
    last = next((summary for summary in batches if summary.manifest == manifest), None)
    earlier = {job.spec.label: job for job in records.jobs(last.id)} if last else {}
    rows = [
        {**_plan(job, earlier.get(job.spec.label), last, store), "line": wanted.line}
        for job, wanted in zip(jobs, expansion.jobs, strict=True)
    ]
    actions = [row["action"] for row in rows]
    return {
        "manifest": manifest,
        "compared_with": last and last.id,
        "counts": {name: actions.count(name) for name in ("cached", "build", "verify", "fail")},
        "jobs": rows,
    }


def _plan(job: Job, earlier: Job | None, last: Summary | None, store: Store) -> dict[str, Any]:
    spec, error, stage = job.spec, job.error, None
    if job.state == "queued" and job.stage == 0:
        stage = lookups.first_uncached(request_of(spec, job.cpu), store)
        if spec.extra and (stage is None or stages.follows_build(stage)):
            stage = stages.CONVERT.name  # All is cached, but of another version of the exporter.
        elif stage == stages.CHECK.name:  # It reads no weights, and finds faults now.
            result = run_work(Work(stage, spec, spec.source), store)
            error = result if isinstance(result, Failure) else None
            stage = job.stages[job.stages.index(stage) + 1]
    elif job.state == "queued":
        stage = job.stage_name
    action = "cached" if stage is None else "verify" if stages.follows_build(stage) else "build"
    action = "fail" if error else action
    return {
        "model": spec.model,
        "profile": spec.profile,
        "precision": spec.precision,
        "target": spec.target,
        "action": action,
        "cached": action in ("cached", "verify"),
        "from_stage": None if error else stage,
        "why": _why(job, earlier, last) if action in ("build", "verify") else None,
        "error": error and vars(error),
    }


def _why(job: Job, earlier: Job | None, last: Summary | None) -> str:
    if earlier is None or last is None:
        return "new"
    if changes := changed_inputs(earlier.spec, job.spec, last.compiler != compiler_fingerprint()):
        return f"{', '.join(changes)} changed"
    if earlier.state != "succeeded":
        return f"last time: {earlier.state}"
    if job.stage_name == "measure":
        return "not measured on this CPU yet"
    return "no longer in the store" if earlier.verified or not job.stage else "not verified yet"
