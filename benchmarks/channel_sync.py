"""Sync a changing channel while readers load it, and kill some of the syncs.

python -m benchmarks.channel_sync [SYNCS]
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import onnx
from onnx import helper, numpy_helper

import graphkiln
from benchmarks.farm_rig import GRAPHKILN, Rig, open_rig, until
from graphkiln.farm.client import open_farm
from graphkiln.farm.runs import Runs
from graphkiln.tasks.records.jobs import new_batch_id
from graphkiln.tasks.reports.folder_switch import HIDDEN

_WIDTH, _VERSIONS, _READERS = 256, 3, 2
_WEIGHTS = ("off", "own", "shared")


def write_scaler(path: Path, factor: float, width: int = _WIDTH, output: str = "y") -> Path:
    """Write a model that multiplies by `factor`, which only its weights tell."""
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", width])
        for name in ("x", output)
    )
    weights = numpy_helper.from_array(np.eye(width, dtype=np.float32) * factor, "w")
    node = helper.make_node("MatMul", ["x", "w"], [output])
    graph = helper.make_graph([node], "scaler", [x], [y], [weights])
    path.parent.mkdir(parents=True, exist_ok=True)
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def factor_of(place: Path, width: int = _WIDTH) -> float:
    with graphkiln.load(place, threads=1) as model:
        (y,) = model.run({"x": np.ones((1, width), np.float32)}).values()
    return float(y[0, 0])


def _write_manifest(rig: Rig, version: int) -> Path:
    """Each model keeps its weights in another way, and their variants come and go."""
    path = str(write_scaler(rig.folder / "scaler.onnx", version))
    models = [{"path": path, "name": how, "options": {"external_weights": how}} for how in _WEIGHTS]
    defaults = {"profiles": {f"p{version % 2}": {}}, "verify": False}
    return rig.manifest(models, defaults=defaults, gates={"lost_variants": "allow"})


def _read(folder: Path, versions: dict[str, int], stop: Event) -> Counter[str]:
    """Load every model, again and again. While the report stays, all must be of its release."""
    counts: Counter[str] = Counter()
    while not stop.is_set():
        try:
            before = json.loads((folder / "report.json").read_bytes())["batch"]
            factors = {factor_of(folder / model) for model in _WEIGHTS}
            after = json.loads((folder / "report.json").read_bytes())["batch"]
        except (OSError, graphkiln.GraphKilnError) as error:
            print(error, file=sys.stderr)
            counts["missing"] += 1
        else:
            counts["mixed"] += not factors <= {versions[before], versions[after]}
        counts["reads"] += 1
        time.sleep(0.002)
    return counts


def _sync(rig: Rig, folder: Path, ending: signal.Signals | None, chance: random.Random) -> bool:
    """Sync as a serving host does, with no broker. Say whether the signal ended it."""
    command = [*GRAPHKILN, "fetch", "--channel", "live", "-o", str(folder)]
    sign = folder / HIDDEN / chance.choice(["new", "current", "current"])
    with subprocess.Popen(
        command, env=os.environ | {"GRAPHKILN_BROKER": ""}, stdout=subprocess.DEVNULL
    ) as process:
        if ending:
            until(lambda: sign.exists() or process.poll() is not None, pause=0.0002)
            time.sleep(chance.uniform(0, 0.004))
            process.send_signal(ending)
    assert process.returncode in (0, ending and -ending), rig.log()
    return process.returncode != 0


def measure(rig: Rig, syncs: int) -> Counter[str]:
    """The rig has a worker, and is this process's environment."""
    folder, chance, stop = rig.folder / "served", random.Random(0), Event()
    versions: dict[str, int] = {}
    counts = Counter(syncs=syncs)
    rig.run("schedule", "add", "live", _write_manifest(rig, 1), "--cron", "@monthly")

    def release(version: int) -> None:
        _write_manifest(rig, version)
        with open_farm() as farm:
            runs = Runs(farm)
            run = runs.await_end("live", runs.start_now("live", new_batch_id()))
        assert run.outcome == "passed", run.note
        versions[run.batch] = version

    release(1)
    _sync(rig, folder, None, chance)
    with ThreadPoolExecutor(_READERS) as pool:
        readers = [pool.submit(_read, folder, versions, stop) for _ in range(_READERS)]
        try:
            for left in reversed(range(syncs)):
                release(1 + (syncs - left) % _VERSIONS)
                ending = (None, signal.SIGKILL, None, signal.SIGTERM)[left % 4]
                if _sync(rig, folder, ending, chance) and ending:
                    counts[f"ended by {ending.name}"] += 1
                if ending != signal.SIGKILL:  # What that leaves, the next sync removes.
                    paths = folder.rglob("*")
                    counts["hidden"] += sum(p.name[0] == "." or p.is_symlink() for p in paths)
        finally:
            stop.set()
    for reader in readers:
        counts.update(reader.result())
    counts["files"] = sum(path.is_file() for path in folder.rglob("*"))
    return counts


def main() -> None:
    with tempfile.TemporaryDirectory() as name, open_rig(Path(name)) as rig, rig.environment():
        rig.start_worker()
        counts = measure(rig, int(sys.argv[1]) if sys.argv[1:] else 50)
    print(json.dumps({"missing": 0} | counts, indent=2))
    sys.exit(bool(counts["mixed"] or counts["missing"] or counts["hidden"]))


if __name__ == "__main__":
    main()
