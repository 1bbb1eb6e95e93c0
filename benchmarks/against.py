"""This checkout's models beside another's: python -m benchmarks.against CHECKOUT [MODEL ...]

Both are loaded by this checkout's runtime and timed in turns, on noise. Models of pictures are
also timed on photographs, which come from scikit-image.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import graphkiln
from benchmarks.corpus import MODELS, Feed, Model
from benchmarks.report import Report, count_threads, describe_machine, milliseconds
from graphkiln.pipeline.measure.timing import race

_PHOTOGRAPHS = ("astronaut.png", "coffee.png", "rocket.jpg")
_COMPILE = "import graphkiln; graphkiln.compile({!r}, {!r}, shapes={!r}, verify=False)"


def compile_in(checkout: Path, model: Model, path: Path) -> Path:
    code = _COMPILE.format(str(model.path.resolve()), str(path), model.shapes)
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    subprocess.run([sys.executable, "-c", code], cwd=checkout, env=environment, check=True)
    return path


def photographs(model: Model) -> Iterator[Feed]:
    """Yield each photograph at the model's size, between -1 and 1."""
    if len((port := model.inputs[0]).shape) != 4:
        return
    import skimage
    from PIL import Image

    for name in _PHOTOGRAPHS:
        picture = Image.open(Path(skimage.__file__).parent / "data" / name).convert("RGB")
        pixels = np.asarray(picture.resize(port.shape[:1:-1]), np.float32) / 127.5 - 1
        yield {port.name: np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}


def time_both(paths: list[Path], feeds: list[Feed], threads: int, rounds: int) -> list[float]:
    models = [graphkiln.load(path, threads=threads) for path in paths]
    runs = {model: lambda model=model: [model.run(feed) for feed in feeds] for model in models}
    return [timing.p50 / len(feeds) for timing in race(runs, 0, rounds).values()]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.against", description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*", metavar="MODEL")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], metavar="N")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_intermixed_args()
    checkouts = [arguments.checkout.resolve(), Path(__file__).parent.parent]
    report, ratios = Report(), defaultdict[tuple[str, int], list[float]](list)
    report.say(describe_machine(["numpy"]))
    report.table("model", "inputs", "threads", "other ms", "this ms", "extra time")
    for model in (MODELS[name] for name in arguments.names or MODELS):
        with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
            paths = [
                compile_in(c, model, Path(folder, f"{n}.kiln")) for n, c in enumerate(checkouts)
            ]
            for kind, feeds in {
                "noise": [model.feed()],
                "photographs": [*photographs(model)],
            }.items():
                for threads in arguments.threads if feeds else ():
                    other, this = time_both(paths, feeds, threads, arguments.rounds)
                    ratios[kind, threads].append(this / other)
                    times = map(milliseconds, (other, this))
                    report.row(model.name, kind, threads, *times, f"{this / other - 1:+.1%}")
    for (kind, threads), found in ratios.items():
        extra = geometric_mean(found) - 1
        report.say(f"{len(found)} models on {kind}, {count_threads(threads)}: {extra:+.1%}.")


if __name__ == "__main__":
    main()
