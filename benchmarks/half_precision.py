"""Models that ONNX Runtime's own tool has converted to float16, compiled without fallback.

    python -m benchmarks.half_precision [MODEL ...]

Prints each output's largest difference from ONNX Runtime over its largest magnitude, and fails
above 1e-2. Either runtime's distance from the float32 model is shown beside it.
"""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.transformers.float16 import convert_float_to_float16

import graphkiln
from benchmarks.corpus import MODELS, T5_ENCODER, Model

TOLERANCE = 1e-2
USUAL = (T5_ENCODER.name, "resnet18")


def measure(model: Model, folder: Path) -> float:
    source = folder / "half.onnx"
    onnx.save(convert_float_to_float16(onnx.load(model.path)), source)
    single = model.feed()
    if "attention_mask" in single:
        single["attention_mask"][:, -16:] = 0
    half = {name: x.astype(np.float16) if x.dtype.kind == "f" else x for name, x in single.items()}
    path = graphkiln.compile(source, folder / "half.kiln", shapes=model.shapes, fallback=False)
    with graphkiln.load(path) as compiled:
        ours = list(compiled.run(half).values())
    theirs, exact = _reference(source, half), _reference(model.path, single)
    error = _error(ours, theirs)
    print(
        f"{model.name}: {error:.1e} from ONNX Runtime. From the float32 model, GraphKiln is "
        f"{_error(ours, exact):.1e} and ONNX Runtime {_error(theirs, exact):.1e}.",
        flush=True,
    )
    return error


def _reference(source: Path, feeds: Mapping[str, Any]) -> list[Any]:
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return list(onnxruntime.InferenceSession(source, settings).run(None, feeds))


def _error(got: Sequence[Any], wanted: Sequence[Any]) -> float:
    pairs = zip(got, wanted, strict=True)
    return float(np.max([abs(a.astype(float) - b).max() / abs(b).max() for a, b in pairs]))


def main(names: Sequence[str]) -> int:
    models = MODELS | {T5_ENCODER.name: T5_ENCODER}
    if not set(names) <= set(models):
        sys.exit(f"{__doc__}\nThe models: {' '.join(models)}")
    with tempfile.TemporaryDirectory() as folder:
        errors = [measure(models[name], Path(folder)) for name in names or USUAL]
    return int(not all(error <= TOLERANCE for error in errors))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
