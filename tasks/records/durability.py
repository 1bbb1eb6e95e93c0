"""Waiting until what Redis has accepted would survive a power cut and a fail-over."""

import logging
import time
from contextlib import suppress
from typing import Any

import redis
from tenacity import RetryError, Retrying, retry_if_result, stop_after_delay, wait_fixed

from graphkiln.tasks.records.broker import PREFIX

_REPLICA_MILLISECONDS = 3000  # Under the connection's timeout.
_SYNC_PERIOD_SECONDS = 1.1  # Of appendfsync everysec, and one turn of the server's timer.
_DISK_SECONDS = 30

_log = logging.getLogger(__name__)


def await_durable(client: Any) -> None:
    with suppress(redis.ResponseError):  # Some hosted servers withhold INFO or WAIT.
        info = client.info()
        if replicas := info.get("connected_slaves"):
            _await_replicas(client, replicas)
        if info.get("aof_enabled") and sync_policy(client) in ("everysec", None):
            # WAITAOF would do, from Redis 7.2 on. A sync under way may have begun too early.
            _await_disk(client)
            time.sleep(_SYNC_PERIOD_SECONDS)
            _await_disk(client)


def sync_policy(client: Any) -> str | None:
    """Return the server's appendfsync, or None if it does not tell."""
    with suppress(redis.ResponseError):
        policy: str | None = client.config_get("appendfsync").get("appendfsync")
        return policy
    return None


def _await_replicas(client: Any, replicas: int) -> None:
    # WAIT covers what came before this connection's last write, so it is given one.
    with client.pipeline(transaction=False) as pipe:
        pipe.set(f"{PREFIX}replicated", "", ex=1).wait(replicas, _REPLICA_MILLISECONDS)
        if pipe.execute()[-1] < replicas:
            _log.warning("A replica of the broker lags: a fail-over to it now would lose this.")


def _await_disk(client: Any) -> None:
    stop, pause = stop_after_delay(_DISK_SECONDS), wait_fixed(0.02)
    while_pending = Retrying(retry=retry_if_result(bool), stop=stop, wait=pause)
    try:
        while_pending(lambda: client.info("persistence").get("aof_pending_bio_fsync"))
    except RetryError:
        _log.warning("The broker's disk lags: a power cut now would lose this.")
