"""The farm's state and totals as Prometheus metrics."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from graphkiln.dashboard import documents
from graphkiln.farm.base import Farm
from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.tasks.records.jobs import Job
from graphkiln.tasks.records.ledger import RedisLedger
from graphkiln.tasks.reports.documents import Document

_LATEST_BATCHES = 100  # Without Redis there is no list of the open ones.


class FarmCollector(Collector):
    def __init__(self, farm: Farm) -> None:
        self._farm = farm

    def collect(self) -> Iterator[Metric]:
        ledger = documents.redis_ledger(self._farm)
        batches = ledger.open_batches() if ledger else self._farm.records.batches(_LATEST_BATCHES)
        batches = [batch for batch in batches if batch.finished is None]
        jobs = {state: sum(b.counts[state] for b in batches) for state in ("queued", "running")}
        yield GaugeMetricFamily("graphkiln_open_batches", "Unfinished batches.", len(batches))
        yield _by("state", jobs, GaugeMetricFamily, "graphkiln_jobs", "Unfinished jobs.")
        if ledger:
            state = documents.workers(self._farm)
            yield from _workers(state)
            backlog = dict.fromkeys(["any", *TARGETS], 0) | ledger.backlog()
            about = "Queued and running tasks."
            yield _by("target", backlog, GaugeMetricFamily, "graphkiln_backlog", about)
            yield GaugeMetricFamily("graphkiln_tasks", about, sum(backlog.values()))
            yield from _totals(state, ledger)
            yield from _trials(ledger)
            yield from _schedules(documents.schedules(self._farm))
            yield from _speeds(documents.channel_jobs(self._farm, ledger))


def _workers(state: Document) -> Iterator[Metric]:
    workers = state["workers"]
    busy = sum(len(worker["jobs"]) for worker in workers)
    slots = {"busy": busy, "idle": max(sum(worker["slots"] for worker in workers) - busy, 0)}
    depths = {stage["name"]: 0 for stage in state["stages"]}
    for queue in state["queues"]:
        depths[queue["stage"]] += queue["depth"]
    yield GaugeMetricFamily("graphkiln_workers", "Workers alive.", len(workers))
    yield _by("state", slots, GaugeMetricFamily, "graphkiln_slots", "The workers' slots.")
    yield _by("stage", depths, GaugeMetricFamily, "graphkiln_queue_depth", "Queued tasks.")


def _totals(state: Document, ledger: RedisLedger) -> Iterator[Metric]:
    seconds = SummaryMetricFamily("graphkiln_stage_seconds", "Finished stages.", labels=["stage"])
    for stage in state["stages"]:
        seconds.add_metric([stage["name"]], stage["ran"] + stage["cached"], stage["seconds"])
    yield seconds
    ended = dict.fromkeys(["succeeded", "failed", "cancelled"], 0)
    ended |= documents.totals_under("jobs:", ledger.metrics())
    hits = {stage["name"]: stage["cached"] for stage in state["stages"]}
    hits["submission"] = ended.pop("cached at submission", 0)
    ended["succeeded"] += hits["submission"]
    counter = CounterMetricFamily
    yield _by("stage", hits, counter, "graphkiln_cache_hits", "Work answered from the cache.")
    yield _by("state", ended, counter, "graphkiln_jobs_ended", "Jobs that ended.")
    yield _by("cause", state["retries"], counter, "graphkiln_retries", "Stages that were retried.")


def _trials(ledger: RedisLedger) -> Iterator[Metric]:
    totals = ledger.metrics()
    count = sum(documents.totals_under("trials:", totals).values())
    seconds = totals.get("trial seconds", 0)
    yield SummaryMetricFamily("graphkiln_trial_seconds", "Finished trials.", count, seconds)


def _speeds(jobs: Iterable[tuple[str, Job]]) -> Iterator[Metric]:
    labels, gauge = ["schedule", "model", "variant", "cpu"], GaugeMetricFamily
    seconds = gauge("graphkiln_model_seconds", "One run of a channel's model.", labels=labels)
    speedup = gauge("graphkiln_model_speedup", "Over its source's runtime.", labels=labels)
    for schedule, job in jobs:
        if job.speed:
            values = [schedule, job.spec.model, job.spec.variant, job.speed["cpu"]]
            seconds.add_metric(values, job.speed["ms"] / 1e3)
            if job.speed["speedup"]:
                speedup.add_metric(values, job.speed["speedup"])
    yield from (seconds, speedup)


def _schedules(state: Document) -> Iterator[Metric]:
    gauge, found = GaugeMetricFamily, state["schedules"]
    yield gauge("graphkiln_schedulers", "Schedulers alive.", len(state["schedulers"]))
    for fact, about in {
        "failing": "1 if the last run that ended failed, a run has stalled, or it cannot fire.",
        "held": "1 if a run awaits `schedule promote`.",
    }.items():
        values = {each["name"]: bool(each[fact]) for each in found}
        yield _by("schedule", values, gauge, f"graphkiln_schedule_{fact}", about)
    about = "1 for each gate that holds that run."
    reasons = gauge("graphkiln_schedule_held_by", about, labels=["schedule", "gate"])
    for each in found:
        for gate in each["held"]["held_by"] if each["held"] else ():
            reasons.add_metric([each["name"], gate], 1)
    yield reasons


def _by(
    label: str,
    values: Mapping[str, float],
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    about: str,
) -> Metric:
    family = kind(name, about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
