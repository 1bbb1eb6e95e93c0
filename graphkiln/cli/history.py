"""The commands that look back: the list of batches, a job's log, and the difference of two."""

import time
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from textwrap import indent
from typing import Annotated, Any

import typer
from rich.text import Text

from graphkiln.cli.arguments import BatchId, Json, open_farm
from graphkiln.cli.batch_output import local_time, styled, tally
from graphkiln.cli.output import out, print_json, table
from graphkiln.runtime.errors import RequestError
from graphkiln.runtime.text import one_line
from graphkiln.tasks.records.jobs import Event, Job
from graphkiln.tasks.reports.comparison import compare_jobs
from graphkiln.tasks.reports.documents import event_document, summary_document
from graphkiln.tasks.units import show_bytes, show_seconds

_MOST_LOGS = 40


def batches(
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 20, as_json: Json = False
) -> None:
    """List the latest batches."""
    with open_farm() as farm:
        found = [summary_document(summary) for summary in farm.records.batches(limit)]
    if as_json:
        return print_json({"batches": found})
    rows = table("Batch", "State", "Submitted", "Jobs", "From")
    rows.columns[0].no_wrap = True
    for batch in found:
        origin = batch["schedule"] or batch["manifest"].rpartition("/")[2]
        when = local_time(batch["submitted"])[5:-3]
        rows.add_row(batch["batch"], styled(batch["state"]), when, tally(batch["counts"]), origin)
    return out.print(rows if found else "There are no batches.")


def logs(
    batch: BatchId = "latest",
    job: Annotated[
        str | None, typer.Argument(help="A model, MODEL/VARIANT or pattern. Default: all.")
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only the jobs that failed.")] = False,
    as_json: Json = False,
) -> None:
    """Show what happened to a batch's jobs, stage by stage, and what the stages printed."""
    with open_farm() as farm:
        batch = farm.find(batch)
        jobs = [one for one in farm.records.jobs(batch) if job is None or _is_named(one, job)]
        if not jobs:
            raise RequestError(
                f"Batch {batch} has no job {job!r}.",
                f"`graphkiln status {batch} --all` lists them.",
            )
        jobs = [one for one in jobs if one.error or not failed]
        shown = jobs
        if job is None and not as_json:
            shown = sorted(jobs, key=lambda one: one.error is None)[:_MOST_LOGS]
        timelines = [(one, farm.records.events(batch, one.index)) for one in shown]
    if as_json:
        return print_json({"batch": batch, "jobs": [_log_document(*one) for one in timelines]})
    for one, events in timelines:
        _print_log(one, events)
    if not jobs:
        out.print("No job has failed.")
    if len(shown) < len(jobs):
        out.print(f"{len(jobs) - len(shown)} more jobs are not shown. Name one, or give '*'.")
    return None


def diff(before: BatchId, after: BatchId, as_json: Json = False) -> None:
    """Compare two batches: which jobs came, went or changed, and which of their inputs did."""
    with open_farm() as farm:
        old, new = (farm.records.summary(farm.find(batch)) for batch in (before, after))
        jobs = compare_jobs(
            farm.records.jobs(old.id), farm.records.jobs(new.id), old.compiler != new.compiler
        )
    counts = Counter(job["change"] for job in jobs)
    if as_json:
        return print_json({"before": old.id, "after": new.id, "counts": counts, "jobs": jobs})
    rows = table("Job", "Change", "Before", "After", "Inputs that differ")
    for job in jobs:
        if job["change"] != "unchanged":
            outcomes = _outcome(job["before"]), _outcome(job["after"])
            rows.add_row(job["job"], styled(job["change"]), *outcomes, ", ".join(job["inputs"]))
    if rows.row_count:
        out.print(rows)
    return out.print(", ".join(f"{count} {change}" for change, count in counts.items()) + ".")


def _is_named(job: Job, name: str) -> bool:
    names = job.spec.model, job.spec.label
    return name in names or any(fnmatchcase(one, name) for one in names)


def _log_document(job: Job, events: list[Event]) -> dict[str, Any]:
    return {
        "job": job.spec.label,
        "state": job.state,
        "error": job.error and vars(job.error),
        "events": [*map(event_document, events)],
    }


def _print_log(job: Job, events: list[Event]) -> None:
    out.print(Text.assemble((one_line(job.spec.label), "bold"), " ", styled(job.state)))
    for event in events:
        facts = [
            f"  {time.strftime('%H:%M:%S', time.localtime(event.time))}",
            f"{event.stage:10} {event.what}",
            "" if event.seconds is None else f"in {show_seconds(event.seconds)}",
            f"with {show_bytes(event.memory)}" if event.memory else "",
            f"on {event.worker}" if event.worker else "",
        ]
        note = f": {event.note}" if event.note and event.what != "failed" else ""
        log = f"\n{indent(event.log.rstrip(), '    | ')}" if event.log else ""
        out.print(" ".join(filter(None, facts)) + note + log, soft_wrap=True)
    if job.error:
        out.print(indent(f"{job.error.message}\n{job.error.hint}", "  "), soft_wrap=True)
    elif job.cached and not events:
        out.print("  Answered from the cache at submission.")


def _outcome(outcome: Mapping[str, Any] | None) -> str:
    if outcome and outcome["sha256"]:
        return f"{outcome['sha256'][:8]} {show_bytes(outcome['bytes'])}"
    return outcome["state"] if outcome else ""
