"""The workers and schedulers that are alive."""

import json
import os
import socket
from collections.abc import Sequence

from graphkiln.tasks.records.broker import PREFIX
from graphkiln.tasks.records.jobs import Summary, from_fields, to_fields
from graphkiln.tasks.records.ledger import RedisLedger
from graphkiln.tasks.records.queues import Queue, Worker, queue_prefix, why_unserved
from graphkiln.tasks.records.scripts import read_script

_ALIVE_SECONDS = 10
_SERVED_SECONDS = 60  # Tasks wait this long for the last worker of their CPU to come back.
_WRITE = read_script("write")


def worker_name() -> str:
    return f"graphkiln-{os.getpid()}@{socket.gethostname()}"


def announce(ledger: RedisLedger, worker: Worker) -> None:
    entry = json.dumps(to_fields(worker))
    commands: list[list[object]] = [
        ["SET", f"{PREFIX}worker:{worker.name}", entry, "EX", _ALIVE_SECONDS],
        ["SADD", f"{PREFIX}workers", worker.name],
    ]
    for queue in () if worker.draining else worker.queues:
        if Queue.named(queue).on:
            commands.append(["SET", f"{PREFIX}served:{queue}", worker.name, "EX", _SERVED_SECONDS])
    _write_even_if_full(ledger, commands)


def withdraw(ledger: RedisLedger, name: str) -> None:
    commands = [["DEL", f"{PREFIX}worker:{name}"], ["SREM", f"{PREFIX}workers", name]]
    _write_even_if_full(ledger, commands)


def forget_dead(ledger: RedisLedger) -> None:
    names = set(ledger.redis.smembers(f"{PREFIX}workers"))
    if dead := names - {worker.name for worker in list_workers(ledger)}:
        ledger.redis.srem(f"{PREFIX}workers", *dead)


def list_workers(ledger: RedisLedger) -> list[Worker]:
    with ledger.redis.pipeline(transaction=False) as pipe:
        for name in sorted(ledger.redis.smembers(f"{PREFIX}workers")):
            pipe.get(f"{PREFIX}worker:{name}").hkeys(f"{PREFIX}load:{name}")
        replies = pipe.execute()
    loads = [sorted(filter(None, map(ledger.job_of, tasks))) for tasks in replies[1::2]]
    return [
        from_fields(Worker, {**json.loads(text), "jobs": jobs})
        for text, jobs in zip(replies[::2], loads, strict=True)
        if text
    ]


def announce_scheduler(ledger: RedisLedger, host: str) -> None:
    now = ledger.redis.time()[0]
    key = f"{PREFIX}schedulers"
    commands = [["ZREMRANGEBYSCORE", key, 0, now], ["ZADD", key, now + _ALIVE_SECONDS, host]]
    _write_even_if_full(ledger, commands)


def scheduler_hosts(ledger: RedisLedger) -> list[str]:
    return list(ledger.redis.zrangebyscore(f"{PREFIX}schedulers", ledger.redis.time()[0], "inf"))


def why_held_up(ledger: RedisLedger, summary: Summary) -> list[str]:
    """Say why no worker takes from some of the queues of a batch's compiler."""
    prefix, workers = queue_prefix(summary.compiler), list_workers(ledger)
    queues = (queue for queue in ledger.depths() if queue.startswith(prefix))
    return sorted({why for queue in queues if (why := why_unserved(queue, workers))})


def _write_even_if_full(ledger: RedisLedger, commands: Sequence[Sequence[object]]) -> None:
    """Signs of life take no more room than they did, and must not stop when Redis is full."""
    ledger.redis.eval(_WRITE, 0, PREFIX, json.dumps(commands))
