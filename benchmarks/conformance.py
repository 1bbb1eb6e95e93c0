"""Compile real models without fallback, and compare them with ONNX Runtime at several shapes.

python -m benchmarks.conformance [corpus] [light] [decoder] [MODEL ...]
"""

import math
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import graphkiln
from benchmarks.corpus import FOLDER, MODELS, Model
from graphkiln.pipeline.formats.onnx.reference.node_by_node import NodeByNode

Feed = dict[str, Any]
Row = tuple[str, float, float]  # What was compared, its error, and the error allowed.

TOLERANCE, QUANTISED_TOLERANCE = 2e-4, 3e-2
DECODER_STEPS = 32

_TEXT = [(1, 7), (3, 50), (1, 256)]
_OTHER_SHAPES = {
    "piper-ljspeech": [(1, 9), (2, 31), (1, 100)],
    "ppocr-det": [(1, 3, 320, 480), (2, 3, 256, 256), (1, 3, 736, 352)],
    "ppocr-rec": [(1, 3, 48, 96), (3, 3, 48, 200), (2, 3, 48, 648)],
}


def reference(path: Path) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 3
    return onnxruntime.InferenceSession(path, settings)


def native(path: Path, folder: Path, **keywords: Any) -> Any:
    output = graphkiln.compile(path, folder / "m.kiln", fallback=False, verify=False, **keywords)
    return graphkiln.load(output)


def error(ours: dict[str, Any], theirs: list[Any]) -> float:
    """Return the largest difference over the largest magnitude; infinity for NaN or a misfit."""
    errors = [
        np.abs(a - b).max(initial=0) / np.abs(b).max(initial=1e-30)
        if a.shape == b.shape
        else np.inf
        for a, b in zip(ours.values(), theirs, strict=True)
    ]
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def other_feeds(model: Model) -> Iterator[Feed]:
    """Yield inputs at three other shapes, in which the later part of each row is padding."""
    first = model.inputs[0].shape
    shapes = _TEXT if len(first) == 2 else [(batch, *first[1:]) for batch in (2, 3, 5)]
    for shape in _OTHER_SHAPES.get(model.name, shapes):
        inputs = [replace(i, shape=shape) if i.shape == first else i for i in model.inputs]
        feed = replace(model, inputs=inputs).feed()
        lengths = shape[1] * (np.arange(shape[0]) + 3) // (shape[0] + 3)
        if "attention_mask" in feed:
            feed["attention_mask"] = (np.arange(shape[1]) < lengths[:, None]).astype(np.int64)
        if "input_lengths" in feed:
            feed["input_lengths"] = lengths
        yield feed


def check_corpus_model(model: Model, folder: Path) -> Iterator[Row]:
    session = reference(model.path)
    for kind, shapes in ("static", model.shapes), ("dynamic", {}):
        with native(model.path, folder, shapes=shapes) as compiled:
            for feed in [model.feed(), *([] if shapes else other_feeds(model))]:
                shape = "x".join(map(str, next(iter(feed.values())).shape))
                what = f"{model.name}, {kind}, at {shape}"
                if model.quantised:
                    yield quantised_row(what, model, compiled, session, feed)
                else:
                    yield what, fault(model, compiled, session, feed, TOLERANCE), TOLERANCE


def fault(model: Model, compiled: Any, session: Any, feed: Feed, tolerance: float) -> float:
    """Return the error from ONNX Runtime, or 0 if that is too large but is ONNX Runtime's own.

    It is, if the compiled model is the nearer of the two to the result in float64.
    """
    ours, theirs = compiled.run(feed), session.run(None, feed)
    if (found := error(ours, theirs)) <= tolerance:
        return found
    exact = list(in_float64(model.path).run_exactly(feed).values())
    return 0 if error(ours, exact) <= error(dict(enumerate(theirs)), exact) else found


@cache
def in_float64(path: Path) -> NodeByNode:
    return NodeByNode(onnx.load(path), numpy_helper.to_array, libraries=())


def quantised_row(what: str, model: Model, compiled: Any, session: Any, feed: Feed) -> Row:
    """Give the median error over several texts, and beside it ONNX Runtime's against itself.

    One activation that rounds the other way changes all later layers, so on long inputs even
    ONNX Runtime, with its optimisations on and off, is further apart than the tolerance.
    """
    optimised, ours, theirs = onnxruntime.InferenceSession(model.path), [], []
    for shift in range(9):
        shifted = {**feed, "input_ids": np.roll(feed["input_ids"], shift)}
        wanted = session.run(None, shifted)
        ours.append(fault(model, compiled, session, shifted, QUANTISED_TOLERANCE))
        theirs.append(error(dict(enumerate(optimised.run(None, shifted))), wanted))
    own = f"{what} (ONNX Runtime: {np.median(theirs):.1e})"
    return own, float(np.median(ours)), QUANTISED_TOLERANCE


def with_random_weights(model: onnx.ModelProto, power: float) -> onnx.ModelProto:
    """Replace each ConstantOfShape by seeded weights that multiply the signal's power so."""
    graph, random = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    gains = {n.input[i] for n in graph.node if n.op_type == "BatchNormalization" for i in (1, 4)}
    # Some models scale channels with a Mul, by an unsqueezed weight.
    factors = {name for node in graph.node if node.op_type == "Mul" for name in node.input}
    gains |= {node.input[0] for node in graph.node if node.output[0] in factors}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = tuple(shapes[node.input[0]])
        values = random.standard_normal(shape, np.float32)
        if node.output[0] in gains:
            values = random.uniform(0.7, 1.1, shape).astype(np.float32)
        else:
            rows = next((size for size in shape if size > 1), 1)
            values *= math.sqrt(power * rows / math.prod(shape)) if len(shape) > 1 else 0.05
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    constants = {tensor.name for tensor in graph.initializer}
    for value in [value for value in graph.input if value.name in constants]:
        graph.input.remove(value)
    if graph.node[-1].op_type == "Softmax":  # It would hide errors in all but the largest scores.
        graph.output.add(name=graph.node[-1].input[0])
    model.ir_version = max(model.ir_version, 4)
    return model


def check_light_models(folder: Path) -> Iterator[Row]:
    for path in sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx")):
        # Some keep batch statistics that were gathered on pixels of 0 to 255.
        for power, brightness in (1.2, 1), (2, 1), (2, 128):
            onnx.save(with_random_weights(onnx.load(path), power), source := folder / "light.onnx")
            session, random = reference(source), np.random.default_rng(1)
            (port,) = session.get_inputs()
            images = [
                random.uniform(-n, n, port.shape).astype(np.float32)
                for n in (brightness, 2 * brightness)
            ]
            feeds = [{port.name: image} for image in images]
            wanted = [session.run(None, feed) for feed in feeds]
            if error({"": wanted[0][-1]}, wanted[1][-1:]) > 100 * TOLERANCE:
                break
        else:
            sys.exit(f"The output of {path.stem} ignores its input, so it would prove nothing.")
        with native(source, folder) as compiled:
            errors = [error(compiled.run(f), w) for f, w in zip(feeds, wanted, strict=True)]
        yield path.stem, max(errors), TOLERANCE


def check_decoder(folder: Path) -> Iterator[Row]:
    """Each runtime is fed its own keys and values, so errors may add up from step to step."""
    path = FOLDER / "distilgpt2-decoder.onnx"
    if not path.exists():
        sys.exit(f"There is no {path}. Run: python -m benchmarks.make_decoder")
    session, errors = reference(path), []
    ports = session.get_inputs()[2:]
    names = [port.name for port in ports]
    ours = theirs = [np.zeros((2, p.shape[1], 0, p.shape[3]), np.float32) for p in ports]
    ids = np.array([[464, 2068, 7586, 21831], [7454, 2402, 257, 640]])
    with native(path, folder) as compiled:
        for _ in range(DECODER_STEPS):
            mask = np.ones((2, ours[0].shape[2] + ids.shape[1]), np.int64)
            feed = {"input_ids": ids, "attention_mask": mask}
            got = compiled.run(feed | dict(zip(names, ours, strict=True)))
            wanted = session.run(None, feed | dict(zip(names, theirs, strict=True)))
            errors.append(error(got, wanted))
            ours, theirs, ids = list(got.values())[1:], wanted[1:], wanted[0][:, -1:].argmax(-1)
    yield f"distilgpt2 with past keys and values, {DECODER_STEPS} steps", max(errors), TOLERANCE


def rows(names: list[str], folder: Path) -> Iterator[Row]:
    for name, model in MODELS.items():
        if name in names or "corpus" in names:
            yield from check_corpus_model(model, folder)
    if "light" in names:
        yield from check_light_models(folder)
    if "decoder" in names:
        yield from check_decoder(folder)


def main() -> None:
    names = sys.argv[1:] or ["corpus", "light", "decoder"]
    if not {"corpus", "light", "decoder", *MODELS}.issuperset(names):
        sys.exit(f"{__doc__}\nmodels: {' '.join(MODELS)}")
    warnings.simplefilter("ignore")
    failed = 0
    with tempfile.TemporaryDirectory() as folder:
        for what, found, allowed in rows(names, Path(folder)):
            failed += not (passed := found <= allowed)
            print(f"{what:58}{found:9.1e}  {'ok' if passed else 'FAILED'}", flush=True)
    sys.exit(failed and f"{failed} comparisons failed.")


if __name__ == "__main__":
    main()
