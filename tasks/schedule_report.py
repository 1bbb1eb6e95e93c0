"""The JSON documents of schedules and their runs."""

import time

from graphkiln.tasks import webhook
from graphkiln.tasks.report import Document, timestamp
from graphkiln.tasks.schedules import Run, Schedule

_OVERDUE_SECONDS = 10  # A scheduler that is running fires well within this.


def run_document(run: Run) -> Document:
    return {
        "due": timestamp(run.due),
        "trigger": run.trigger,
        "outcome": run.outcome,
        "batch": run.batch or None,
        "ended": timestamp(run.ended),
        "note": run.note,
    }


def schedule_document(schedule: Schedule, last: Run | None) -> Document:
    due = schedule.next_due
    return {
        "name": schedule.name,
        "manifest": schedule.manifest,
        "cron": schedule.cron,
        "tz": schedule.zone,
        "paused": schedule.paused,
        "next": timestamp(due),
        "overdue": due is not None and due + _OVERDUE_SECONDS < time.time(),
        "last": last and run_document(last),
        "channel": schedule.releases[0].batch if schedule.releases else None,
        "webhook": webhook.shown_webhook(schedule.webhook),
        "webhook_error": schedule.webhook_error or None,
    }
