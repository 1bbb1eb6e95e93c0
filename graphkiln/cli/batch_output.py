"""Showing a batch: its progress while it runs, and the closing table."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from rich.table import Table
from rich.text import Text

from graphkiln.cli.output import err, out, print_note, some, table
from graphkiln.runtime.text import one_line, printable
from graphkiln.tasks.records.jobs import Summary
from graphkiln.tasks.units import show_bytes, show_seconds, show_speed

MOST_ROWS = 40
_MOST_CAUSES = 20
_MOST_NAMES = 5
_QUIET_SECONDS = 10  # Between lines of progress, where there is no terminal.
_GRACE_SECONDS = 2  # A worker may be starting.
_STYLES = {
    **dict.fromkeys(["succeeded", "built", "passed", "promoted", "ok", "added"], "green"),
    **dict.fromkeys(["failed", "failing", "unconfirmed", "error", "fail", "removed"], "bold red"),
    **dict.fromkeys(["cancelled", "held", "missed", "skipped", "warning", "changed"], "yellow"),
    **dict.fromkeys(["cached", "running"], "cyan"),
}


def styled(word: str) -> Text:
    return Text(word, _STYLES.get(word, ""))


def local_time(stamp: str, zone: str | None = None) -> str:
    moment = datetime.fromisoformat(stamp).astimezone(ZoneInfo(zone) if zone else None)
    return f"{moment:%Y-%m-%d %H:%M:%S}"


def variant(job: Mapping[str, Any]) -> str:
    return f"{job['profile']}-{job['precision']}-{job['target']}"


def tally(counts: Mapping[str, int]) -> str:
    numbers = {"built": counts["succeeded"] - counts["cached"], **counts}
    names = ("built", "cached", "failed", "cancelled", "running", "queued")
    return ", ".join(f"{numbers[name]} {name}" for name in names if numbers[name])


@contextmanager
def bar(caption: str = "") -> Iterator[Callable[..., None]]:
    """Show how much of a total is done: as a bar on a terminal, or else in a line now and then."""
    if err.is_terminal:
        from rich import progress

        words = progress.TextColumn("{task.description}", markup=False)
        columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
        with progress.Progress(*columns, words, console=err.console, transient=True) as shown:
            task = shown.add_task("", total=None)
            yield lambda done, total, text=caption: shown.update(
                task, completed=done, total=total, description=text
            )
        return
    due = time.monotonic() + _QUIET_SECONDS

    def show(done: int, total: int, text: str = caption) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _QUIET_SECONDS
            err.print(f"{done}/{total} {text}", soft_wrap=True)

    yield show


@contextmanager
def watching() -> Iterator[Callable[[Summary, str | None], None]]:
    """Yield a watcher for `Farm.wait`."""
    told: str | None = None
    fine = time.monotonic()
    with bar() as show:

        def watch(summary: Summary, why: str | None) -> None:
            nonlocal told, fine
            trials = f"; {summary.trials_done}/{summary.trials_asked} trials"
            words = tally(summary.counts) + (trials if summary.trials_asked else "")
            show(summary.ended, summary.total, words)
            if why is None:
                told, fine = None, time.monotonic()
            elif why != told and time.monotonic() - fine > _GRACE_SECONDS:
                told = why
                print_note(f"The batch is waiting. {why}")

        yield watch


def print_status(status: Mapping[str, Any], every_job: bool = False) -> None:
    jobs = status["jobs"]
    if status["counts"]["total"] > MOST_ROWS and not every_job:
        jobs = [job for job in jobs if job["state"] == "running"][:MOST_ROWS]
    if jobs:
        out.print(_job_table(jobs))
    for group in status["failures"][:_MOST_CAUSES]:
        print_failure(group, group["jobs"])
    if more := len(status["failures"][_MOST_CAUSES:]):
        out.print(f"There are {more} more causes; --json has them all.")
    for lack in ("unverified", "unmeasured"):
        for reason in sorted({job[lack] for job in status["jobs"] if job[lack]})[:5]:
            line = Text.assemble((f"built but {lack}: ", "yellow"), printable(reason))
            out.print(line, soft_wrap=True)
    for reason in status["waiting"]:
        out.print(Text.assemble(("waiting: ", "yellow"), reason), soft_wrap=True)
    head = Text.assemble(f"Batch {status['batch']} ", styled(status["state"]))
    out.print(head + f": {tally(status['counts'])}.", soft_wrap=True)


def print_failure(error: Mapping[str, Any], labels: list[str]) -> None:
    head = f"{len(labels)} failed at {error['stage']}: "
    out.print(Text.assemble((head, "bold red"), printable(error["message"])), soft_wrap=True)
    if example := error.get("example"):
        out.print(f"  for example: {one_line(example)}", soft_wrap=True)
    if error["hint"]:
        out.print(Text.assemble(("  hint: ", "cyan"), printable(error["hint"])), soft_wrap=True)
    out.print(f"  jobs: {one_line(some(labels, _MOST_NAMES))}\n", soft_wrap=True)


def _job_table(jobs: list[Mapping[str, Any]]) -> Table:
    measured = any(job["speed"] for job in jobs)
    rows = table("Model", "Variant", "Result", "Verified", "Size", "Time", *["Speed"] * measured)
    for job in jobs:
        rows.add_row(
            *_row(job), *([show_speed(job["speed"], briefly=True)] if job["speed"] else [])
        )
    return rows


def _row(job: Mapping[str, Any]) -> list[str | Text]:
    built = job["state"] == "succeeded"
    result = styled(("cached" if job["cached"] else "built") if built else job["state"])
    if job["state"] == "running":
        result += f" {job['stage']}"
        result += ", {done}/{asked} trials".format_map(job["trials"]) if job["trials"] else ""
    return [
        job["model"],
        f"{job['profile']} {job['precision']} {job['target']}",  # So that it wraps between words.
        result,
        ("yes" if job["verified"] else "no") if built else "",
        show_bytes(job["bytes"]) if built else "",
        show_seconds(job["seconds"]) if job["seconds"] else "",
    ]
