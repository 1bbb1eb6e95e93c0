"""The Celery app, one thin task per stage, batches, job records and schedules."""
