"""How often the gate on speed holds a slower model, and how often one that is just as fast.

Every run is a schedule's, on a real Redis and worker. It has new weights, so it is built, verified,
measured and compared anew.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.farm_rig import Rig, open_rig
from benchmarks.report import Report, describe_machine
from graphkiln.farm.client import open_farm
from graphkiln.farm.runs import Runs
from graphkiln.runtime.cpu import usable_cores
from graphkiln.tasks.records.jobs import new_batch_id

_LAYERS, _SLOWER_LAYERS, _WIDTH = 10, 13, 192
# It competes for the caches and the memory as well as for a core.
_NEIGHBOUR = "import numpy as np\nx = np.ones(1 << 23)\nwhile True: x += 1"


def write_chain(path: Path, layers: int, seed: int, width: int = _WIDTH) -> Path:
    """Write a perceptron of equal layers, whose time is in proportion to their number."""
    random, nodes, weights = np.random.default_rng(seed), [], []
    for n in range(layers):
        values = random.normal(0, (2 / width) ** 0.5, (width, width)).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{n}"))
        nodes.append(helper.make_node("MatMul", [f"h{n}" if n else "x", f"w{n}"], [f"p{n}"]))
        nodes.append(helper.make_node("Relu", [f"p{n}"], ["y" if n + 1 == layers else f"h{n + 1}"]))
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [width, width]) for n in "xy")
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def _run_each(rig: Rig, layers: int, seeds: range) -> Iterator[tuple[bool, dict[str, Any]]]:
    """Yield whether each run was held, and its comparison with the channel."""
    for seed in seeds:
        write_chain(rig.folder / "chain.onnx", layers, seed)
        with open_farm() as farm:
            runs = Runs(farm)
            run = runs.await_end("nightly", runs.start_now("nightly", new_batch_id()))
        assert run.outcome != "failed" and run.held_by.keys() <= {"max_slowdown"}, run.note
        [job] = rig.ledger.jobs(run.batch)
        assert job.built and not run.uncompared, run.note
        print(run.outcome, job.comparison, file=sys.stderr, flush=True)
        yield run.outcome == "held", job.comparison


def _add_row(report: Report, label: str, runs: list[tuple[bool, dict[str, Any]]]) -> int:
    held, slowdowns = sum(one for one, _ in runs), [found["slowdown"] for _, found in runs]
    again = sum(found["measurements"] > 1 for _, found in runs)
    spread = f"{min(slowdowns):+.0%} to {max(slowdowns):+.0%}"
    report.row(label, f"{held} of {len(runs)}", spread, again)
    return held


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gates", description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="of each kind")
    about = "busy processes beside the runs of equal speed; by default one for each core"
    parser.add_argument("--neighbours", type=int, default=usable_cores(), help=about)
    parser.add_argument("--write", action="store_true", help="update docs/schedules.md")
    given, report, started = parser.parse_args(), Report(), time.monotonic()
    count, columns = given.runs, ("Each run's model", "Runs held", "Slowdown found", "Timed again")
    with (
        tempfile.TemporaryDirectory() as name,
        open_rig(Path(name), "--appendfsync", "no") as rig,
        rig.environment(),
    ):
        rig.start_worker()
        manifest = rig.manifest([str(write_chain(rig.folder / "chain.onnx", _LAYERS, 0))])
        rig.run("schedule", "add", "nightly", manifest, "--cron", "@monthly")
        [_] = _run_each(rig, _LAYERS, range(1))
        slower = [*_run_each(rig, _SLOWER_LAYERS, range(1, count + 1))]
        for _ in range(given.neighbours):
            rig.start(sys.executable, "-c", _NEIGHBOUR, OPENBLAS_NUM_THREADS="1")
        equal = [*_run_each(rig, _LAYERS, range(count + 1, 2 * count + 1))]
    report.table(*columns, first_width=44)
    missed = count - _add_row(
        report, f"{_SLOWER_LAYERS} layers, for the channel's {_LAYERS}", slower
    )
    alarms = _add_row(report, "New weights, beside busy processes", equal)
    report.say(describe_machine(["onnxruntime"]))
    print(f"It took {time.monotonic() - started:.0f} s.", file=sys.stderr)
    if given.write:
        report.write("gates")
    sys.exit(bool(missed or alarms))


if __name__ == "__main__":
    main()
