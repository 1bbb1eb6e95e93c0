"""Compiles Keras models with no fallback, verifies them, and times them beside TensorFlow.

    python -m benchmarks.tensorflow_check [compile | bare | time] [--models NAME ...]

`compile` makes each model as a frozen graph (compiled for a batch of 1) and as a SavedModel (with
a free batch). `bare` compiles and runs the frozen ones where TensorFlow cannot be imported.
`time` races those against TensorFlow with its graph optimisations on.
"""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import graphkiln
from graphkiln import api
from graphkiln.atc.resolve import resolve_options
from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.measure.bench import choose_inputs
from graphkiln.pipeline.measure.timing import race
from graphkiln.store import open_store

VISION = ("ResNet50", "MobileNetV2", "EfficientNetB0", "DenseNet121", "InceptionV3")
LEAST_SPEEDUP = 1.5

_BARE = """
import sys
sys.modules["tensorflow"] = None
import graphkiln, numpy
from graphkiln.pipeline.measure.bench import choose_inputs
source, verified, path = sys.argv[1:]
options = {"dims": {"x_0": 1}, "fallback": False, "verify": False, "options": {"cache": False}}
models = [graphkiln.load(file) for file in (verified, graphkiln.compile(source, path, **options))]
feeds = choose_inputs(models[0], {}, {})
wanted, got = (model.run(feeds) for model in models)
assert all(numpy.array_equal(got[name], wanted[name]) for name in wanted)
"""


def compile_both(name: str, folder: Path, _: argparse.Namespace) -> bool:
    if not (folder / f"{name}.pb").exists():
        from benchmarks.tensorflow_models import make

        make(name, folder)
    passed = True
    for source, dims in (f"{name}.pb", {"x_0": 1}), (name, {}):
        request = resolve_options(dims=dims, fallback=False)
        verdict = api.build(folder / source, folder / f"{source}.kiln", request).verdict
        print(f"{source}: {verdict}", flush=True)
        passed &= verdict.verified
    return passed


def compile_bare(name: str, folder: Path, _: argparse.Namespace) -> bool:
    files = [str(folder / f"{name}{suffix}") for suffix in (".pb", ".pb.kiln", ".bare.kiln")]
    passed = subprocess.run([sys.executable, "-c", _BARE, *files]).returncode == 0
    print(f"{name}.pb without TensorFlow: {'the same results' if passed else 'FAILED'}", flush=True)
    return passed


def time_both(name: str, folder: Path, arguments: argparse.Namespace) -> bool:
    store, location, passed = open_store(), str(folder / f"{name}.pb"), True
    source = load_source(capture(location, store).key, store)
    open_rival = find_format(source.format).open_rival
    for threads in arguments.threads:
        model = graphkiln.load(f"{location}.kiln", threads=threads)
        feeds = choose_inputs(model, {}, {})
        # The comparison means little unless the outputs depend on the input.
        others = {key: np.flip(array, 1).copy() for key, array in feeds.items()}
        (first,), (second,) = model.run(feeds).values(), model.run(others).values()
        change = np.abs(first - second).max() / np.abs(first).max()
        with open_rival(source, store, location, model.description, threads) as rival:
            runs = {"ours": partial(model.run, feeds), "theirs": partial(rival.load(), feeds)}
            ours, theirs = (timing.p50 for timing in race(runs, arguments.seconds).values())
        print(
            f"{name}, threads={threads}: {ours * 1e3:.1f} ms, TensorFlow {theirs * 1e3:.1f} ms, "
            f"{theirs / ours:.2f}x (another input moves the output by {change:.0%})",
            flush=True,
        )
        passed &= change > 0.01 and (name not in VISION or theirs / ours >= LEAST_SPEEDUP)
    return passed


STEPS = {"compile": compile_both, "bare": compile_bare, "time": time_both}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", nargs="?", choices=list(STEPS))
    parser.add_argument("--models", nargs="+", default=[*VISION, "encoder", "lstm"])
    parser.add_argument("--folder", type=Path, default=Path("build/tensorflow"))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3.0)
    arguments = parser.parse_args()
    # TensorFlow reads this once, as Keras makes the first model. Without it, it takes every core.
    os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "1"
    arguments.folder.mkdir(parents=True, exist_ok=True)
    steps = [STEPS[arguments.step]] if arguments.step else STEPS.values()
    passes = [
        step(name, arguments.folder, arguments) for step in steps for name in arguments.models
    ]
    sys.exit(not all(passes))


if __name__ == "__main__":
    main()
