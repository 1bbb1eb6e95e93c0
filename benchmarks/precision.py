"""What narrow weights and image preprocessing cost: `python -m benchmarks.precision PART`."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import graphkiln
from benchmarks.auto_peers import Rows
from benchmarks.comparison import prepare
from benchmarks.corpus import MODELS, Model
from benchmarks.report import Report, count_threads, describe_machine, times
from graphkiln.pipeline.measure.timing import race

MEAN, SCALE = [124, 116, 104], [0.01712, 0.01751, 0.01743]

_ROWS = 32
_RACE_SECONDS = 2
_WEIGHTS = {kind: {"precision": kind} for kind in ("fp32", "fp16", "bf16", "int8")}
_CALIBRATED = {
    "calibrated int8": {"precision": "int8", "calibrate": True},
    "with `reduce_range`": {"precision": "int8", "calibrate": True, "reduce_range": True},
}


def weights(folder: Path) -> Report:
    """minilm, which is bound by arithmetic, and distilgpt2 at one token, by memory."""
    report, columns = Report(), [*_WEIGHTS, *_CALIBRATED][1:]
    report.table("", *columns, first_width=56)

    def row(label: str, cells: Mapping[str, str]) -> None:
        report.row(label, *(cells.get(column, "") for column in columns))

    def size_and_speed(model: Model, paths: Mapping[str, Path], *threads: int) -> None:
        whole = model.path.stat().st_size
        sizes = {kind: f"{path.stat().st_size / whole:.1%}" for kind, path in paths.items()}
        row(f"{model.name}: size, against its source", sizes)
        for count in threads:
            runs = {kind: partial(prepare(p, count), model.feed()) for kind, p in paths.items()}
            raced = race(runs, _RACE_SECONDS)
            speeds = {kind: times(raced["fp32"].p50 / each.p50) for kind, each in raced.items()}
            row(f"{model.name}: speed over our fp32, on {count_threads(count)}", speeds)

    encoder, decoder = MODELS["minilm"], MODELS["distilgpt2"].resized(1, 1)
    data = {name: rows[:_ROWS] for name, rows in np.load(encoder.data_path()).items()}
    paths = _build(encoder, _WEIGHTS, folder) | _build(encoder, _CALIBRATED, folder, data)
    size_and_speed(encoder, paths, 1)
    unseen = Rows(encoder, unseen=True)
    errors = {kind: max(unseen.errors(prepare(paths[kind], 2), range(_ROWS))) for kind in columns}
    label = f"minilm: `cosine` error on {_ROWS} unseen paragraphs"
    row(label, {kind: f"{error:.1e}" for kind, error in errors.items()})
    size_and_speed(decoder, _build(decoder, _WEIGHTS, folder), 1, 2)
    return report


def _build(
    model: Model, variants: Mapping[str, Mapping[str, Any]], folder: Path, data: Any = None
) -> dict[str, Path]:
    """Unverified, so that no node is kept in fp32."""
    build = partial(graphkiln.compile, model.path, shapes=model.shapes, data=data, verify=False)
    return {
        kind: build(folder / f"{model.name} {kind}.kiln", options=options)
        for kind, options in variants.items()
    }


def images(folder: Path) -> None:
    """resnet50 through atc, with and without AIPP, against NumPy and ONNX Runtime."""
    source = MODELS["resnet50"].path
    fields = [f"mean_chn_{c}: {MEAN[c]} var_reci_chn_{c}: {SCALE[c]}" for c in range(3)]
    block = f"aipp_op {{ aipp_mode: static input_format: RGB888_U8 {' '.join(fields)} }}"
    (folder / "aipp.cfg").write_text(block)
    atc = [sys.executable, "-m", "graphkiln", "atc", "--framework=5"]
    atc += [f"--model={source.absolute()}", "--dynamic_batch_size=1,2,4"]
    atc += ["--soc_version=Ascend310P3", "--input_shape=pixel_values:-1,3,224,224"]
    subprocess.run([*atc, "--output=out/r50", "--insert_op_conf=aipp.cfg"], cwd=folder, check=True)
    subprocess.run([*atc, "--output=out/plain"], cwd=folder, check=True)
    built_in, plain = (graphkiln.load(folder / f"out/{name}.kiln", 1) for name in ("r50", "plain"))
    session = onnxruntime.InferenceSession(source)
    for batch in (4, 2, 1):
        pixels = np.random.default_rng(batch).integers(0, 256, (batch, 224, 224, 3), np.uint8)
        floats = ((pixels - np.float32(MEAN)) * np.float32(SCALE)).transpose(0, 3, 1, 2).copy()
        raw, prepared = {"pixel_values": pixels}, {"pixel_values": floats}
        [ours], [theirs] = built_in.run(raw).values(), session.run(None, prepared)
        print(f"batch {batch}: error {np.abs(ours - theirs).max() / np.abs(theirs).max():.1e}")
    times = race({"with": partial(built_in.run, raw), "without": partial(plain.run, prepared)}, 6)
    added = times["with"].p50 / times["without"].p50 - 1
    print(f"batch 1, 1 thread: {times['without'].p50 * 1e3:.1f} ms; preprocessing adds {added:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    parser.add_argument("part", choices=["weights", "images"])
    parser.add_argument("--write", action="store_true", help="Put the weights' table in the docs.")
    asked = parser.parse_args()
    if asked.write and asked.part != "weights":
        parser.error("Only weights has a table to write.")
    with tempfile.TemporaryDirectory() as folder:
        if asked.part == "images":
            images(Path(folder))
            return
        report = weights(Path(folder))
    report.say(describe_machine(["onnxruntime"]))
    if asked.write:
        report.write("precision")


if __name__ == "__main__":
    main()
