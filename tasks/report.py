"""The status document of a batch, and its JUnit form."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from typing import Any
from xml.etree import ElementTree

from graphkiln.tasks.delivery import file_of
from graphkiln.tasks.jobs import STAGE_NAMES, Job, Summary, count_states
from graphkiln.tasks.roster import Worker, queue_of, why_unserved

Document = dict[str, Any]

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def status_document(
    summary: Summary, jobs: Sequence[Job], workers: Sequence[Worker] | None
) -> Document:
    """Describe a batch. `workers` is None where the farm starts its own."""

    @cache
    def reason(queue: str) -> str | None:
        return None if workers is None else why_unserved(queue, workers)

    entries = [
        _job_document(job, reason(queue_of(summary, job)) if job.state == "queued" else None)
        for job in jobs
    ]
    return {
        **summary_document(replace(summary, counts=count_states(jobs))),
        "waiting": sorted({entry["waiting"] for entry in entries if entry["waiting"]}),
        "failures": group_failures(jobs),
        "jobs": entries,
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


def group_failures(jobs: Sequence[Job]) -> list[Document]:
    """Group the failed jobs whose messages differ only in numbers and in the model's file."""
    groups: dict[tuple[str, str], list[Job]] = defaultdict(list)
    for job in jobs:
        if job.error:
            cause = re.sub(
                r"\b[0-9][0-9.e+-]*", "", job.error.message.replace(job.spec.location, "")
            )
            groups[job.error.stage, cause].append(job)
    return [
        {**vars(group[0].error), "count": len(group), "jobs": [job.spec.label for job in group]}
        for group in sorted(groups.values(), key=len, reverse=True)
    ]


def junit_report(status: Mapping[str, Any]) -> bytes:
    counts = status["counts"]
    root = ElementTree.Element("testsuites")
    suite = _element(
        root,
        "testsuite",
        name=f"graphkiln {status['batch']}",
        tests=counts["total"],
        failures=counts["failed"],
        errors=0,
        skipped=counts["total"] - counts["failed"] - counts["succeeded"],
    )
    for job in status["jobs"]:
        name = f"{job['profile']}-{job['precision']}-{job['target']}"
        case = _element(
            suite, "testcase", classname=job["model"], name=name, time=job["seconds"] or 0
        )
        if error := job["error"]:
            failure = _element(case, "failure", type=error["stage"], message=error["message"])
            failure.text = _NOT_XML.sub("?", f"{error['message']}\n{error['hint']}")
        elif job["state"] != "succeeded":
            _element(case, "skipped", message=job["state"])
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def timestamp(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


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
        "error": job.error and vars(job.error),
        "index": job.index,
        "source": spec.location,
        "stage": STAGE_NAMES[job.stage] if job.state in ("queued", "running") else None,
        "waiting": waiting,
        "file": artefact and file_of(spec),
        "sha256": artefact,
        "bytes": artefact and job.size,
        "difference": job.difference,
        "unverified": job.unverified or None,
        "attempts": job.attempts,
        "worker": job.worker,
        "seconds": job.started and job.finished and round(job.finished - job.started, 3),
    }


def _element(parent: ElementTree.Element, tag: str, **attributes: Any) -> ElementTree.Element:
    texts = {name: _NOT_XML.sub("?", str(value)) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, texts)
