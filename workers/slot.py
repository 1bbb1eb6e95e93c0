"""One of a worker's slots: it claims a stage or a trial, runs it under a lease, and reports."""

import logging
import os
import time
from contextlib import suppress

import redis

from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.pipeline.fingerprint import compiler_fingerprint
from graphkiln.tasks.execution import Suspension
from graphkiln.tasks.records.broker import retrying
from graphkiln.tasks.records.jobs import Failure
from graphkiln.tasks.records.writer import Lease, Records
from graphkiln.workers.isolation import Report, Sandbox

_RENEWAL_SECONDS = 1
_PATIENCE_SECONDS = 120

retry_until_redis_answers = retrying(_PATIENCE_SECONDS, lambda e: isinstance(e, redis.RedisError))
_log = logging.getLogger(__name__)


def runnable_targets() -> list[str]:
    return [name for name, target in TARGETS.items() if target.runs_here]


class Slot:
    def __init__(self, records: Records, sandbox: Sandbox, worker: str, memory: int) -> None:
        self._records, self._sandbox = records, sandbox
        self._taker = {
            "worker": worker,
            "memory": memory,
            "compiler": compiler_fingerprint(),
            "targets": runnable_targets(),
            "cpu": cpu_kind(),
        }

    def attempt(self, job: str, stage: int, epoch: int) -> bool:
        """Run a job's stage, if it is ours to run. Return whether its chain is to go on."""
        try:
            return self._attempt(job, stage, epoch)
        except redis.RedisError as error:  # The reaper sees to the job once Redis is back.
            _log.error("Gave up waiting for the broker: %s", error)
            return False

    def _attempt(self, job: str, stage: int, epoch: int) -> bool:
        records, token = self._records, os.urandom(8).hex()
        lease = retry_until_redis_answers(records.claim, job, stage, epoch, token, **self._taker)
        if lease is None:
            return False
        report, label = self._run(lease), lease.work.spec.label
        if report is None:
            _log.info("%s: stopped, because it was cancelled or given to another", label)
            return False
        outcome, event = report
        if isinstance(outcome, Failure):
            _log.warning("%s: %s: %s", label, event.stage, outcome.message)
            retry_until_redis_answers(records.fail, lease, outcome, event)
            return False
        if isinstance(outcome, Suspension):
            retry_until_redis_answers(records.suspend, lease, outcome.trials)
            return False
        if outcome.last:
            _log.info("%s: done (job %s)", label, job)
        changes, last = outcome.changes, outcome.last
        return retry_until_redis_answers(records.commit, lease, changes, event, last)

    def _run(self, lease: Lease) -> Report | None:
        """Wait for the stage, renewing its lease. Return None if the lease is taken from us."""
        report = None
        try:
            self._sandbox.start(lease.work)
            renewed = time.monotonic()
            while (report := self._sandbox.poll()) is None:
                if time.monotonic() - renewed >= _RENEWAL_SECONDS:
                    with suppress(redis.RedisError):  # While Redis is away, nobody takes the job.
                        if not self._records.renew(lease):
                            break
                    renewed = time.monotonic()
        finally:
            if report is None:
                self._sandbox.close()
        return report
