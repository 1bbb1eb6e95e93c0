"""Compile Hub repositories that have no ONNX file, by name, and compare each with transformers.

python -m benchmarks.hub_check [--write] [OWNER/NAME ...]
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import graphkiln
from benchmarks.report import Report
from graphkiln.runtime.model import Model

TASKS = {
    "distilbert/distilbert-base-cased-distilled-squad": "question answering",
    "distilbert/distilgpt2": "text generation",
    "facebook/dinov2-small": "image features",
    "microsoft/resnet-50": "image classification",
    "openai/whisper-tiny": "speech recognition",
}
SMALL = {"batch": 1, "sequence": 9, "decoder_sequence": 1, "height": 96, "width": 96}
LARGE = {"batch": 3, "sequence": 40, "decoder_sequence": 5, "height": 64, "width": 128}
SHAPES = SMALL | {"images": 1, "samples": 4000}, LARGE | {"images": 2, "samples": 6500}
TOLERANCE = 2e-4


def make_feeds(model: Model, sizes: dict[str, int]) -> dict[str, Any]:
    random, feeds = np.random.default_rng(0), {}
    for port in model.description.gears[0].inputs:
        shape = [sizes.get(size, size) for size in port.shape]
        if port.name == "attention_mask":
            feeds[port.name] = np.ones(shape, np.int64)
            feeds[port.name][1:, -3:] = 0
        elif port.dtype == "int64":
            feeds[port.name] = random.integers(0, 2 if "type" in port.name else 1000, shape)
        else:
            feeds[port.name] = random.standard_normal(shape, np.float32)
    return feeds


def error_of(model: Model, original: Any, feeds: dict[str, Any]) -> float:
    """Return the outputs' worst difference, each over its largest magnitude."""
    with torch.no_grad():
        wanted = original(**{name: torch.tensor(x) for name, x in feeds.items()})
    pairs = [(got, wanted[name].numpy()) for name, got in model.run(feeds).items()]
    assert all(got.shape == want.shape for got, want in pairs)
    return float(np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs]))


def check(name: str, folder: str, report: Report) -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* is unverified")
        path = graphkiln.compile(f"hf://{name}", Path(folder, "model.kiln"), fallback=False)
    [architecture] = transformers.AutoConfig.from_pretrained(name).architectures
    original = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)
    with graphkiln.load(path) as model:
        feeds = [make_feeds(model, sizes) for sizes in SHAPES]
        errors = [error_of(model, original, each) for each in feeds]
    shapes = ["x".join(map(str, each[original.main_input_name].shape)) for each in feeds]
    cells = (f"{error:.1e} at {shape}" for error, shape in zip(errors, shapes, strict=True))
    report.row(name, TASKS.get(name, ""), *cells)
    return all(error <= TOLERANCE for error in errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=TASKS, metavar="OWNER/NAME")
    parser.add_argument("--write", action="store_true", help="put the table into the manual")
    arguments, report = parser.parse_args(), Report()
    transformers.logging.disable_progress_bar()
    report.table("Repository", "Task", "Error at one shape", "Error at another")
    with tempfile.TemporaryDirectory() as folder:
        passed = [check(name, folder, report) for name in arguments.names]
    report.say(f"With transformers {transformers.__version__} and PyTorch {torch.__version__}.")
    if not all(passed):
        sys.exit(f"An error is over {TOLERANCE}.")
    if arguments.write:
        report.write("hub_check")


if __name__ == "__main__":
    main()
