"""The runtimes that GraphKiln is measured against, each with all its optimisations."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from benchmarks.corpus import Feed

Run = Callable[[Feed], Sequence[Any]]

NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def installed() -> list[str]:
    # Importing OpenVINO with its telemetry package installed would report this machine.
    unwanted = {"openvino"} if find_spec("openvino_telemetry") else set()
    return [name for name in NAMES if find_spec(name) and name not in unwanted]


def prepare(peer: str, source: Path, feed: Feed, threads: int, *, fp32: bool) -> Run:
    """Load a model for inputs like `feed`. Without `fp32`, the peer picks its precision."""
    if peer == "onnxruntime":
        session = onnxruntime_session(source, threads)
        return lambda feed: session.run(None, feed)
    request = openvino_model(source, feed, threads, fp32=fp32).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def onnxruntime_session(source: Path, threads: int, **settings: Any) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    for name, value in settings.items():
        setattr(options, name, value)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def openvino_model(source: Path, feed: Feed, threads: int, *, fp32: bool) -> Any:
    model = _openvino().read_model(source)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    return _openvino().compile_model(model, "CPU", openvino_settings(threads, fp32=fp32))


def openvino_settings(threads: int, *, fp32: bool) -> dict[str, Any]:
    return {
        "INFERENCE_NUM_THREADS": threads,
        **({"INFERENCE_PRECISION_HINT": "f32"} if fp32 else {}),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,  # Or it uses one thread where two CPUs share a core.
        "ENABLE_CPU_PINNING": False,  # It would pin the thread that the others are called on.
    }


@cache
def _openvino() -> Any:
    import openvino

    return openvino.Core()


def reference(source: Path) -> Run:
    plain = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return partial(onnxruntime_session(source, 0, graph_optimization_level=plain).run, None)


def relative_error(outputs: Sequence[Any], reference: Sequence[Any]) -> float:
    """Return the largest difference over the largest magnitude, for the worst output."""
    pairs = list(zip(outputs, reference, strict=True))
    if any(found.shape != wanted.shape for found, wanted in pairs):
        return float("inf")
    return float(
        np.max([np.abs(found - wanted).max() / np.abs(wanted).max() for found, wanted in pairs])
    )
