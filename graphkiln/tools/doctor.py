"""Checking that this machine can take part in a farm, and that the farm is set up safely."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import redis

import graphkiln
from graphkiln import api
from graphkiln.farm.base import INSTALL_REDIS
from graphkiln.farm.client import SharedFarm, open_farm
from graphkiln.pipeline.engines.cpu import toolchain
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.fingerprint import compiler_fingerprint
from graphkiln.runtime import load
from graphkiln.runtime.errors import GraphKilnError
from graphkiln.store import open_store
from graphkiln.tasks.records import roster
from graphkiln.tasks.records.broker import PREFIX, Broker
from graphkiln.tasks.records.durability import sync_policy
from graphkiln.tasks.records.ledger import RedisLedger
from graphkiln.tasks.schedules.changes import Schedules
from graphkiln.tasks.units import show_bytes

Level = Literal["ok", "warning", "error"]

_LEAST_REDIS = (6, 2)
_LITTLE_DISK = 2 * 10**9
_REPORT_IT = "This is a fault in GraphKiln. Please report it, with this command's output."
_SYNC_COSTS = {
    "everysec": "every submit waits a second for the disk",
    "no": "a power cut could lose batches that were accepted",
}
_SMALL_MODEL = """
    <ir_version: 8, opset_import: ["": 17]>
    small (float[2] x) => (float[2] y) <float[2] w = {3, 2}> { p = Mul(x, w) y = Relu(p) }
"""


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
        "model": _model,
        "broker": _broker,
    }
    findings = []
    for subject, check in checks.items():
        try:
            for finding in check():
                findings.append(finding)
        except GraphKilnError as error:
            findings.append(Finding(subject, "error", error.message, error.hint, error.exit_status))
        except Exception as error:  # An odd machine is what this command is for.
            message = f"{type(error).__name__}: {error}"
            findings.append(Finding(subject, "error", message, _REPORT_IT, 1))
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


def _model() -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
        source, built = Path(folder, "small.onnx"), Path(folder, "small.kiln")
        onnx.save(onnx.parser.parse_model(_SMALL_MODEL), source)
        api.compile(source, built, verify=False, fallback=False)
        with load(built) as model:
            answer = model.run({"x": np.array([1, -1], np.float32)})["y"].tolist()
    if answer == [3, 0]:
        yield Finding("model", "ok", "A small model builds, loads and runs.")
    else:
        yield Finding("model", "error", f"A small model gives {answer}, not [3, 0].", _REPORT_IT, 1)


def _broker() -> Iterator[Finding]:
    with open_farm() as farm:
        if farm.note:
            yield Finding("broker", "warning", farm.note, INSTALL_REDIS)
        elif not isinstance(farm, SharedFarm):
            yield Finding("broker", "ok", "GRAPHKILN_BROKER is not set: a private Redis is used.")
        else:
            yield Finding("broker", "ok", f"{farm.records.broker.shown} answers.")
            yield from _redis(farm.records)
            yield from _members(farm)


def _redis(ledger: RedisLedger) -> Iterator[Finding]:
    ledger.redis.delete(f"{PREFIX}nothing")  # A replica refuses even this.
    try:
        info = ledger.redis.info()  # Hosted servers leave out what they please.
    except redis.ResponseError:
        info = {}
    version = str(info.get("redis_version", "99"))
    if tuple(map(int, version.split(".")[:2])) < _LEAST_REDIS or info.get("cluster_enabled"):
        hint = "Use one server of version 6.2 or newer."
        yield Finding("redis", "error", f"Redis {version} is too old, or is a cluster.", hint, 1)
    if info.get("role") == "slave":  # One that takes writes, which the next sync would undo.
        hint = "Give the primary's address in GRAPHKILN_BROKER."
        yield Finding("redis", "error", "The server is a replica.", hint, 1)
    if not info.keys() >= {"maxmemory_policy", "aof_enabled"}:
        hint = "Check that it has appendonly yes and maxmemory-policy noeviction."
        yield Finding("redis", "warning", "The server withholds its settings.", hint)
    yield from _redis_memory(info)
    yield from _redis_disk(info, sync_policy(ledger.redis))
    yield from _redis_access(ledger.broker)


def _redis_memory(info: Mapping[str, Any]) -> Iterator[Finding]:
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        message = f"maxmemory-policy is {policy}: a full Redis would drop jobs."
        yield Finding("redis", "error", message, "Set maxmemory-policy noeviction.", 1)
    used, most = info.get("used_memory", 0), info.get("maxmemory", 0)
    if used > 0.8 * most > 0:
        message = f"Redis uses {show_bytes(used)} of its {show_bytes(most)}."
        hint, full = "Raise maxmemory, or lower GRAPHKILN_KEEP.", used >= most
        yield Finding("redis", "error" if full else "warning", message, hint, int(full))


def _redis_disk(info: Mapping[str, Any], policy: str | None) -> Iterator[Finding]:
    if not info.get("aof_enabled", True):
        message = "appendonly is off: a restart would lose batches."
        yield Finding("redis", "warning", message, "Set appendonly yes and appendfsync always.")
    elif cost := _SYNC_COSTS.get(policy or ""):
        message = f"appendfsync is {policy}: {cost}."
        yield Finding("redis", "warning", message, "Set appendfsync always.")


def _redis_access(broker: Broker) -> Iterator[Finding]:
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
