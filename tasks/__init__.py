"""Batches as Celery tasks: manifests, job records, the chain of stages, reports and schedules."""
