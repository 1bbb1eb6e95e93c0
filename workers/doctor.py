"""Checking that this machine can take part in a farm, and that the farm is set up safely."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import redis

import graphkiln
from graphkiln.pipeline.codegen import toolchain
from graphkiln.pipeline.codegen.targets import find_target
from graphkiln.pipeline.fingerprint import compiler_fingerprint
from graphkiln.runtime.errors import GraphKilnError
from graphkiln.store import open_store
from graphkiln.tasks import roster
from graphkiln.tasks.ledger import RedisLedger
from graphkiln.tasks.schedules import Schedules
from graphkiln.tasks.units import show_bytes
from graphkiln.workers.farm import INSTALL_REDIS, SharedFarm, open_farm

Level = Literal["ok", "warning", "error"]

_LEAST_REDIS = (6, 2)
_LITTLE_DISK = 2 * 10**9


@dataclass(frozen=True)
class Finding:
    subject: str
    level: Level
    message: str
    hint: str = ""
    exit_status: int = 0


def examine() -> list[Finding]:
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "toolchain": _toolchain,
        "store": _store,
        "broker": _broker,
    }
    findings = []
    for subject, check in checks.items():
        try:
            for finding in check():
                findings.append(finding)
        except GraphKilnError as error:
            findings.append(Finding(subject, "error", error.message, error.hint, error.exit_status))
    return findings


def _toolchain() -> Iterator[Finding]:
    version = f"GraphKiln {graphkiln.__version__}, compiler {compiler_fingerprint()[:12]}"
    yield Finding("version", "ok", version)
    target = find_target("host")
    toolchain.link([toolchain.compile_object("int answer(void) { return 42; }", target)], target)
    yield Finding("toolchain", "ok", f"It compiles and links for {target.name}.")


def _store() -> Iterator[Finding]:
    store, name = open_store(), f"drafts/doctor-{os.urandom(8).hex()}"
    for files in {store.folder, store.files}:
        files.write(name, b"probe")
        files.read(name)
        files.delete(name)
    free = shutil.disk_usage(store.folder.root).free
    message = f"{store.shown} can be written, and the local disk has {show_bytes(free)} free."
    if free < _LITTLE_DISK:
        yield Finding("store", "warning", message, "Make room: `graphkiln cache gc --max-size`.")
    else:
        yield Finding("store", "ok", message)


def _broker() -> Iterator[Finding]:
    with open_farm() as farm:
        if farm.note:
            yield Finding("broker", "warning", farm.note, INSTALL_REDIS)
        elif not isinstance(farm, SharedFarm):
            yield Finding("broker", "ok", "GRAPHKILN_BROKER is not set: a private Redis is used.")
        else:
            yield Finding("broker", "ok", f"{farm.records.broker.shown} answers.")
            try:
                yield from _redis_settings(farm.records)
            except redis.ResponseError:
                hint = "Check that it has appendonly yes and maxmemory-policy noeviction."
                yield Finding("redis", "warning", "The server withholds its settings.", hint)
            yield from _members(farm)


def _redis_settings(ledger: RedisLedger) -> Iterator[Finding]:
    info, broker = ledger.redis.info(), ledger.broker
    version = str(info["redis_version"])
    if tuple(map(int, version.split(".")[:2])) < _LEAST_REDIS or info.get("cluster_enabled"):
        hint = "Use one server of version 6.2 or newer."
        yield Finding("redis", "error", f"Redis {version} is too old, or is a cluster.", hint, 1)
    if info["maxmemory_policy"] != "noeviction":
        message = f"maxmemory-policy is {info['maxmemory_policy']}: a full Redis would drop jobs."
        yield Finding("redis", "error", message, "Set maxmemory-policy noeviction.", 1)
    if not info["aof_enabled"]:
        message = "appendonly is off: a restart would lose batches, schedules and channels."
        yield Finding("redis", "warning", message, "Set appendonly yes.")
    if info["used_memory"] > 0.8 * info["maxmemory"] > 0:
        message = f"Redis uses {info['used_memory_human']} of its {info['maxmemory_human']}."
        yield Finding("redis", "warning", message, "Raise maxmemory, or lower GRAPHKILN_KEEP.")
    if not broker.url.startswith("unix:") and not broker.has_password:
        message = "Redis has no password: whoever can reach it can run code on the workers."
        yield Finding("redis", "warning", message, "Set requirepass.")
    if broker.tls and str(broker.tls["ssl_cert_reqs"]).lower() != "required":
        message = "The server's certificate is not checked."
        yield Finding("redis", "warning", message, "Give ssl_ca_certs in place of ssl_cert_reqs.")


def _members(farm: SharedFarm) -> Iterator[Finding]:
    workers = farm.workers()
    peers = [worker for worker in workers if worker.compiler == compiler_fingerprint()]
    message = f"{len(peers)} of {len(workers)} running workers have this compiler."
    if peers and peers == workers:
        yield Finding("workers", "ok", message)
    else:
        hint = "Jobs go only to workers of their submitter's version. See `graphkiln workers`."
        yield Finding("workers", "warning", message, hint)
    if others := sorted({worker.store for worker in workers} - {farm.store.shown}):
        message = f"Workers have their store at {', '.join(others)}."
        yield Finding("workers", "warning", message, "It must be the same store as this one.")
    if Schedules(farm.records, farm.store).all() and not roster.scheduler_hosts(farm.records):
        message = "There are schedules, but no scheduler is running."
        yield Finding("scheduler", "warning", message, "Start `graphkiln scheduler`.")
