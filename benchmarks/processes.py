"""Times that need a process of their own: compiling, and starting up."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx

from benchmarks import peers
from benchmarks.corpus import Model
from benchmarks.report import Report, times
from benchmarks.settings import Settings
from graphkiln.pipeline.engines.cpu.kernel_files import KERNEL_FILES
from graphkiln.pipeline.engines.cpu.library import compiling
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.store import open_store

MOST_COMPILE_ROUNDS = 7

# A worker is warm once it has compiled something: here the same model, into another store.
# For a second variant, that was the same model at batch 2, into the same store.
_WARM_COMPILE = """
import os, time, graphkiln
def build(store, name, shapes):
    os.environ["GRAPHKILN_STORE"] = store
    start = time.perf_counter()
    graphkiln.compile({source!r}, store + name, shapes=shapes, verify=False)
    return time.perf_counter() - start
build({warm_up!r}, "/first.kiln", {first!r})
print(build({store!r}, "/second.kiln", {shapes!r}))
"""

_IREE_FLAGS = (
    *("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"),
    *("--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O2"),
    "--iree-llvmcpu-stack-allocation-limit=131072",
)
_IREE_CONVOLUTION_FLAGS = ("--iree-opt-data-tiling", "--iree-global-opt-use-im2col-for-convs")

_FIRST_RESULT = """
import time, numpy
feed = dict(numpy.load({feed!r}))
{program}
print(time.time())
"""
_PROGRAMS = {
    "graphkiln": "import graphkiln\ngraphkiln.load({path!r}, threads={threads}).run(feed)",
    "onnxruntime": """import onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = {threads}
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
session = ort.InferenceSession({path!r}, options)
session.run(None, feed)""",
    "openvino": """import openvino
blob = openvino.Tensor(numpy.memmap({path!r}, mode="c"), shared_memory=True)
model = openvino.Core().import_model(blob, "CPU", {settings!r})
model(feed)""",
}


def compile_time(settings: Settings, report: Report) -> None:
    """Compiling unverified with only the kernel library cached, beside IREE."""
    kernels = settings.scratch()
    headers = {name.replace(".c", ".h") for name in KERNEL_FILES if name.endswith(".c")}
    units = [f'#include "{name}"' for name in sorted(headers & KERNEL_FILES.keys())]
    with compiling(units, find_target("host"), open_store(str(kernels))) as objects:
        objects()
    peer = ["IREE s", "warm speed-up", "fresh speed-up"] if settings.iree else []
    report.table("model", "warm worker s", "fresh process s", "second variant s", *peer)
    for model in settings.models("resnet50", "minilm"):
        runs = {
            "warm": lambda model=model: _compile_warm(model, kernels, settings),
            "fresh": lambda model=model: _compile_fresh(model, kernels, settings),
            "variant": lambda model=model: _compile_warm(model, kernels, settings, variant=True),
        }
        if settings.iree:
            runs["iree"] = _prepare_iree(model, settings.iree, settings.scratch())
        seconds = _medians(runs, min(settings.rounds, MOST_COMPILE_ROUNDS))
        ratios = [times(seconds[-1] / ours) for ours in seconds[:2]] if settings.iree else []
        report.row(model.name, *(f"{each:.2f}" for each in seconds), *ratios)


def startup(settings: Settings, report: Report) -> None:
    """From starting Python to the first result, each runtime loading its own compiled form."""
    names = [f"{peers.NAMES[peer]} s" for peer in settings.peers]
    report.table("model", "threads", "GraphKiln s", *names, "speed-up")
    threads = max(settings.threads)
    for model in settings.models("bert-base"):
        folder = settings.scratch()
        np.savez(folder / "feed.npz", **model.feed())
        files = {"graphkiln": settings.compile(model.path, model.shapes)}
        files |= {peer: _save_compiled(peer, model, threads, folder) for peer in settings.peers}
        runs = {
            name: _prepare_start(name, path, threads, folder / "feed.npz")
            for name, path in files.items()
        }
        seconds = _medians(runs, settings.rounds)
        cells = [f"{each:.2f}" for each in seconds]
        report.row(model.name, threads, *cells, times(min(seconds[1:]) / seconds[0]))
        shutil.rmtree(folder)


def _medians(runs: Mapping[str, Callable[[], float]], rounds: int) -> list[float]:
    samples = [[run() for run in runs.values()] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def _execute(*command: object, **variables: str) -> str:
    environment = {**os.environ, **variables}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed packages have their bytecode.
    words = [str(word) for word in command]
    return subprocess.run(
        words, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def _compile_warm(model: Model, kernels: Path, settings: Settings, variant: bool = False) -> float:
    folder = settings.scratch()
    stores = {name: str(shutil.copytree(kernels, folder / name)) for name in ("warm_up", "store")}
    if variant:
        stores["warm_up"] = stores["store"]
    shapes = {"first": (model.resized(0, 2) if variant else model).shapes, "shapes": model.shapes}
    script = _WARM_COMPILE.format(source=str(model.path), **shapes, **stores)
    seconds = float(_execute(sys.executable, "-c", script))
    shutil.rmtree(folder)
    return seconds


def _compile_fresh(model: Model, kernels: Path, settings: Settings) -> float:
    store = shutil.copytree(kernels, settings.scratch() / "store")
    command = ["-m", "graphkiln", "compile", model.path, "-o", store / "m.kiln", "--no-verify"]
    start = time.perf_counter()
    _execute(sys.executable, *command, *model.shape_flags, GRAPHKILN_STORE=str(store))
    seconds = time.perf_counter() - start
    shutil.rmtree(store)
    return seconds


def _prepare_iree(model: Model, environment: Path, folder: Path) -> Callable[[], float]:
    source, imported = folder / "static.onnx", folder / "model.mlir"
    proto = onnx.load(model.path)
    for value in proto.graph.input:
        for dim, size in zip(
            value.type.tensor_type.shape.dim, model.shapes[value.name], strict=True
        ):
            dim.dim_value = size
    del proto.graph.value_info[:]
    onnx.save(proto, source)
    is_old = any(not opset.domain and opset.version < 17 for opset in proto.opset_import)
    upgrade = ["--opset-version", "17"] if is_old else []
    convolves = any(node.op_type == "Conv" for node in proto.graph.node)
    flags = _IREE_FLAGS + _IREE_CONVOLUTION_FLAGS * convolves

    def run() -> float:
        start = time.perf_counter()
        _execute(environment / "bin/iree-import-onnx", source, *upgrade, "-o", imported)
        _execute(environment / "bin/iree-compile", imported, *flags, "-o", folder / "model.vmfb")
        return time.perf_counter() - start

    return run


def _save_compiled(peer: str, model: Model, threads: int, folder: Path) -> Path:
    path = folder / peer
    if peer == "onnxruntime":
        peers.onnxruntime_session(model.path, threads, optimized_model_filepath=str(path))
    else:
        compiled = peers.openvino_model(model.path, model.feed(), threads, fp32=True)
        path.write_bytes(compiled.export_model().getbuffer())
    return path


def _prepare_start(name: str, path: Path, threads: int, feed: Path) -> Callable[[], float]:
    settings = peers.openvino_settings(threads, fp32=True)
    program = _PROGRAMS[name].format(path=str(path), threads=threads, settings=settings)
    script = _FIRST_RESULT.format(feed=str(feed), program=program)

    def run() -> float:
        start = time.time()
        return float(_execute(sys.executable, "-c", script)) - start

    return run
