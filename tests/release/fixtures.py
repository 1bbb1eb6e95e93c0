"""What a release leaves in tests/runtime/released, and how a farm is restored from it."""

import json
import socket
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from benchmarks.farm_rig import open_rig
from graphkiln.pipeline.fingerprint import compiler_fingerprint
from tests.support import parse

RELEASED = Path(__file__).parents[1] / "runtime/released"
VERSIONS = sorted(path.stem for path in RELEASED.glob("*.kiln"))

# Records name their folder and their machine, so a release is recorded under these names.
FOLDER, HOST = Path("/tmp/graphkiln-release"), "recorder"
TARGET = "x86-64-v2"


def write_manifest(folder, name, *models):
    """A number stands for the model Relu(x * number)."""
    entries = [dict(model) if isinstance(model, dict) else {"path": model} for model in models]
    for entry in entries:
        if isinstance(number := entry["path"], int):
            entry["path"] = f"times{number}.onnx"
            text = "g (float[n,4] x) => (float[n,4] y) { p = Mul(x, w) y = Relu(p) }"
            onnx.save(parse(text, w=np.full(4, number, np.float32)), folder / entry["path"])
    path = folder / f"{name}.json"
    path.write_text(json.dumps({"defaults": {"targets": TARGET}, "models": entries}))
    return path


def dump_redis(redis):
    """Return the commands that rebuild every key. Unlike an RDB file, they suit any server."""
    commands = []
    for key in sorted(redis.keys()):
        match redis.type(key):
            case "string" if redis.ttl(key) < 0:  # The others are signs of life.
                commands.append(["SET", key, redis.get(key)])
            case "hash":
                commands += [["HSET", key, *pair] for pair in sorted(redis.hgetall(key).items())]
            case "list":
                commands += [["RPUSH", key, item] for item in redis.lrange(key, 0, -1)]
            case "set":
                commands.append(["SADD", key, *sorted(redis.smembers(key))])
            case "zset":
                members = redis.zrange(key, 0, -1, withscores=True)
                commands += [["ZADD", key, score, member] for member, score in members]
    return "".join(f"{json.dumps(command)}\n" for command in commands)


@contextmanager
def restore(version, folder):
    """Yield a rig with a release's store and Redis, and `batches`: ids by manifest."""
    with tarfile.open(RELEASED / f"{version}.store.tar.xz") as archive:
        for member in archive:
            file = folder / "store" / member.name.replace(HOST, socket.gethostname())
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(archive.extractfile(member).read())
    with open_rig(folder) as rig, rig.environment():
        dump = (RELEASED / f"{version}.redis.jsonl").read_text().replace(str(FOLDER), str(folder))
        dump = dump.replace(compiler_fingerprint()[:12], "0" * 12)  # It is never the present one.
        for line in dump.splitlines():
            rig.ledger.redis.execute_command(*json.loads(line))
        rig.batches = {Path(one.manifest).stem: one.id for one in rig.ledger.batches(100)}
        yield rig
