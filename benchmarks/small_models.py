"""Synthetic models that show the runtime's own costs."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

import graphkiln
from benchmarks import peers
from benchmarks.report import Report, times
from benchmarks.settings import Settings
from graphkiln.pipeline.measure.timing import race

BRANCHES, LAYERS = 8, 12
LAYER_SIZES = [(4, 32), (8, 64)]  # Rows and width. The GEMM kernel splits neither.


def overhead(settings: Settings, report: Report) -> None:
    """One call of `run` on a one-op model."""
    report.table("model", "GraphKiln µs", "ONNX Runtime µs", "speed-up")
    feed = {name: np.ones(16, np.float32) for name in "ab"}
    for label, size in [("Add, static shape", "16"), ("Add, dynamic shape", "n")]:
        text = f"g (float[{size}] a, float[{size}] b) => (float[{size}] y) {{ y = Add(a, b) }}"
        source = _save(settings.scratch(), text, {})
        model = graphkiln.load(settings.compile(source, None), threads=1)
        runs = {
            "graphkiln": lambda model=model: model.run(feed),
            "onnxruntime": partial(peers.onnxruntime_session(source, threads=1).run, None, feed),
        }
        ours, theirs = (t.p50 * 1e6 for t in race(runs, settings.seconds / 2).values())
        report.row(label, f"{ours:.1f}", f"{theirs:.1f}", times(theirs / ours))


def streams(settings: Settings, report: Report) -> None:
    """Many small branches, with streams and with a single one."""
    report.table("model", "threads", "one stream µs", "streams µs", "speed-up", "same results")
    for rows, width in LAYER_SIZES:
        source = _branches(settings.scratch(), rows, width)
        feed = {"x": np.random.default_rng(0).normal(size=(rows, width)).astype(np.float32)}
        builds = [settings.compile(source, None, max_streams=1), settings.compile(source, None)]
        for threads in settings.threads:
            models = [graphkiln.load(path, threads=threads) for path in builds]
            runs = {model: partial(model.run, feed) for model in models}
            single, many = (t.p50 * 1e6 for t in race(runs, settings.seconds).values())
            same = "yes" if np.array_equal(*(model.run(feed)["y"] for model in models)) else "NO"
            cells = f"{single:.0f}", f"{many:.0f}", times(single / many), same
            report.row(f"layers of {rows} x {width}", threads, *cells)


def _branches(folder: Path, rows: int, width: int) -> Path:
    random = np.random.default_rng(1)
    lines, weights, ends = [], {}, []
    for branch in range(BRANCHES):
        value = "x"
        for layer in range(LAYERS):
            name = f"b{branch}_{layer}"
            weights[f"{name}_w"] = random.normal(0, width**-0.5, (width, width)).astype(np.float32)
            lines += [f"{name}_p = MatMul({value}, {name}_w)", f"{name} = Tanh({name}_p)"]
            value = name
        ends.append(value)
    lines.append(f"y = Sum({', '.join(ends)})")
    shape = f"float[{rows},{width}]"
    return _save(folder, f"g ({shape} x) => ({shape} y) {{ {' '.join(lines)} }}", weights)


def _save(folder: Path, graph: str, weights: dict[str, Any]) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"
