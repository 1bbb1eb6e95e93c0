"""One of a worker's slots: it claims a stage, runs it under a lease, and records the outcome."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import redis

from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.pipeline.fingerprint import compiler_fingerprint
from graphkiln.tasks.records.broker import retrying
from graphkiln.tasks.records.jobs import Failure
from graphkiln.tasks.records.writer import Lease, Records
from graphkiln.workers.isolation import Report, Sandbox

_RENEWAL_SECONDS = 1
_PATIENCE_SECONDS = 120

_Reply = TypeVar("_Reply")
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
        }

    def attempt(self, job: str, stage: int, epoch: int) -> bool:
        """Run a job's stage, if it is ours to run. Return whether its chain is to go on."""
        token = os.urandom(8).hex()
        claim = partial(self._records.claim, job, stage, epoch, token, **self._taker)
        lease = _retry_until_redis_answers(claim)
        if lease is None:
            return False
        report = self._run(lease)
        if report is None:
            _log.info("%s: stopped, because it was cancelled or given to another", lease.spec.label)
            return False
        outcome, event = report.outcome, report.event
        if isinstance(outcome, Failure):
            _log.warning("%s: %s: %s", lease.spec.label, event.stage, outcome.message)
            _retry_until_redis_answers(lambda: self._records.fail(lease, outcome, event))
            return False
        if outcome.last:
            _log.info("%s: done (job %s)", lease.spec.label, job)
        commit = partial(self._records.commit, lease, outcome.changes, event, outcome.last)
        return bool(_retry_until_redis_answers(commit))

    def _run(self, lease: Lease) -> Report | None:
        """Wait for the stage, renewing its lease. Return None if the lease is taken from us."""
        report = None
        try:
            self._sandbox.start(lease.stage, lease.spec, lease.input)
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


def _retry_until_redis_answers(call: Callable[[], _Reply]) -> _Reply | None:
    """Wait out a restart of Redis. If it stays away, the reaper sees to the job afterwards."""
    try:
        return retrying(_PATIENCE_SECONDS, lambda error: isinstance(error, redis.RedisError))(call)
    except redis.RedisError as error:
        _log.error("Gave up waiting for the broker: %s", error)
        return None
