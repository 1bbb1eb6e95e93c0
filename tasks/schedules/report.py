"""The JSON documents of schedules and their runs."""

from collections.abc import Sequence

from graphkiln.runtime.errors import RequestError
from graphkiln.tasks.reports.documents import Document, timestamp
from graphkiln.tasks.schedules import webhook
from graphkiln.tasks.schedules.records import Run, Schedule, not_confirmed

_OVERDUE_SECONDS = 10  # A scheduler that is running fires well within this.


def run_document(run: Run) -> Document:
    return {
        "due": timestamp(run.due),
        "trigger": run.trigger,
        "outcome": run.outcome,
        "batch": run.batch or None,
        "ended": timestamp(run.ended),
        "note": run.note or run.stalled,
        "held_by": run.held_by,
        "uncompared": run.uncompared or None,
        "speeds": run.speeds,
    }


def schedule_document(schedule: Schedule, runs: Sequence[Run], now: float) -> Document:
    """Describe a schedule, given all of its runs, newest first."""
    due, error = _next_time(schedule)
    # Only a run's end sets or clears the alarm. What people do to the channel mends nothing.
    failing = next((run.outcome == "failed" for run in runs if run.ended), False)
    passed_over = ("rolled back", "promoted") if failing or schedule.held else ()
    last = next((run for run in runs if run.outcome not in passed_over), None)
    held, stalled = schedule.held, schedule.run.stalled if schedule.run else ""
    return {
        "name": schedule.name,
        "manifest": schedule.manifest,
        "cron": schedule.cron,
        "tz": schedule.zone,
        "paused": schedule.paused,
        "next": timestamp(due),
        "overdue": due is not None and due + _OVERDUE_SECONDS < now,
        "last": last and run_document(last),
        "failing": failing or error is not None or bool(stalled),
        "error": f"{error.message} {error.hint}" if error else stalled or None,
        "channel": schedule.releases[0].batch if schedule.releases else None,
        "held": held and {"batch": held.batch, "held_by": held.held_by},
        "webhook": webhook.shown_webhook(schedule.webhook),
        "webhook_error": schedule.webhook_error or None,
    }


def _next_time(schedule: Schedule) -> tuple[float | None, RequestError | None]:
    """Return when a schedule fires next, or what keeps it from firing."""
    if schedule.unconfirmed:
        return None, not_confirmed(schedule)
    try:
        schedule.times.check()
    except RequestError as error:
        return None, error
    return None if schedule.paused else schedule.times.next_after(schedule.last_due), None
