"""Arranging documents for the eye: a batch as a grid, and a job as a timeline."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from graphkiln.tasks.reports.documents import Document

_JOBS_PER_PAGE = 600
_MODELS_PER_PAGE = 100
_OUTCOMES = ("built", "cached", "unverified", "failed", "cancelled", "running", "queued")

Row = dict[str, Document]
"""One model's jobs, by variant."""


@dataclass(frozen=True)
class Grid:
    """A page of a batch. Models that have the same variants share a table."""

    tables: Mapping[tuple[str, ...], Mapping[str, Row]]
    models: int  # On all pages.
    page: int
    pages: int


def outcome(job: Document) -> str:
    """Return a job's state, telling apart the ways to succeed."""
    if job["state"] != "succeeded":
        return str(job["state"])
    return "unverified" if not job["verified"] else "cached" if job["cached"] else "built"


def variant(job: Document) -> str:
    return f"{job['profile']} {job['precision']} {job['target']}"


def arrange_grid(jobs: Sequence[Document], name: str, show: str, page: int) -> Grid:
    """Lay out the models whose names contain `name` and that have a job with the outcome `show`."""
    rows: dict[str, Row] = defaultdict(dict)
    for job in jobs:
        if name.casefold() in job["model"].casefold():
            rows[job["model"]][variant(job)] = job
    models = [
        model for model, row in rows.items() if not show or show in map(outcome, row.values())
    ]
    widest = max((len(rows[model]) for model in models), default=1)
    size = max(1, min(_MODELS_PER_PAGE, _JOBS_PER_PAGE // widest))
    pages = max(1, -(-len(models) // size))
    page = min(max(page, 1), pages)
    tables: dict[tuple[str, ...], dict[str, Row]] = defaultdict(dict)
    for model in models[(page - 1) * size : page * size]:
        tables[tuple(rows[model])][model] = rows[model]
    return Grid(tables, len(models), page, pages)


def arrange_timeline(events: Sequence[Document]) -> list[dict[str, Any]]:
    """Give each event a place and a width in per cent. It is recorded when it ends."""
    ends = [datetime.fromisoformat(event["time"]).timestamp() for event in events]
    starts = [end - (event["seconds"] or 0) for end, event in zip(ends, events, strict=True)]
    origin = min(starts, default=0)
    span = max(ends, default=0) - origin or 1
    widths = [max(100 * (event["seconds"] or 0) / span, 0.8) for event in events]
    return [
        {**event, "left": min(100 * (start - origin) / span, 100 - width), "width": width}
        for event, start, width in zip(events, starts, widths, strict=True)
    ]


def progress_segments(batch: Document) -> list[tuple[str, int, float, float]]:
    """Return a batch's bar: an outcome, its count, and a place and width in per cent.

    Only its jobs tell which models are unverified. A summary counts those as built or cached.
    """
    counts = batch["counts"]
    by_state = {**counts, "built": counts["succeeded"] - counts["cached"]}
    parts = Counter(map(outcome, batch["jobs"])) if "jobs" in batch else Counter(by_state)
    segments, left = [], 0.0
    for name in _OUTCOMES:
        if count := parts[name]:
            width = 100 * count / counts["total"]
            segments.append((name, count, left, width))
            left += width
    return segments


def failed_indexes(jobs: Sequence[Document]) -> dict[str, int]:
    """Return the failed jobs' indexes, by the labels under which their causes list them."""
    label = "{model}/{profile}-{precision}-{target}".format_map
    return {label(job): job["index"] for job in jobs if job["error"]}
