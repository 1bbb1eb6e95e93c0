"""What differs between two batches, job by job."""

from collections.abc import Sequence
from typing import Any

from graphkiln.tasks.records.jobs import Job, Spec


def changed_inputs(before: Spec, after: Spec, compiler_changed: bool) -> list[str]:
    """Name the inputs of a job that differ."""
    options = sorted(before.options.keys() | after.options.keys())
    changes = {
        "the model": before.source != after.source,
        **{f"option {key}": before.options.get(key) != after.options.get(key) for key in options},
        "the data": before.data != after.data,
        "the tolerance": before.tolerance != after.tolerance,
        "the metric": before.metric != after.metric,
        "verify": before.verify != after.verify,
        "measure": before.measure != after.measure,
        "the tuning bank": before.bank != after.bank,
        "the compiler": compiler_changed,
    }
    return [name for name, changed in changes.items() if changed]


def compare_jobs(
    before: Sequence[Job], after: Sequence[Job], compiler_changed: bool
) -> list[dict[str, Any]]:
    old, new = ({job.spec.label: job for job in jobs} for jobs in (before, after))
    rows = []
    for label in {**new, **old}:
        first, second = old.get(label), new.get(label)
        inputs = []
        if first and second:
            inputs = changed_inputs(first.spec, second.spec, compiler_changed)
            change = "unchanged" if _outcome(first) == _outcome(second) else "changed"
        else:
            change = "added" if second else "removed"
        outcomes = {"before": first and _outcome(first), "after": second and _outcome(second)}
        rows.append({"job": label, "change": change, "inputs": inputs, **outcomes})
    return rows


def _outcome(job: Job) -> dict[str, Any]:
    size = job.size if job.artefact else None
    return {"state": job.state, "sha256": job.artefact, "bytes": size, "verified": job.verified}
