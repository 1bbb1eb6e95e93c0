"""What narrow weights and image preprocessing cost: `python -m benchmarks.precision [PART...]`."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import graphkiln
from benchmarks.corpus import MODELS
from graphkiln.pipeline.measure.timing import race

SENTENCES = [
    "the kiln is fired for two days before the pots are taken out",
    "she paid for the tickets and waited by the door",
    "how do i reset the password of my bank account",
    "heavy rain closed three roads in the north of the country",
    "a small dog is running across the beach with a red ball",
    "the court ruled that the contract was no longer valid",
    "add the eggs and stir until the sauce is smooth",
    "our train was late so we missed the start of the game",
]
MEAN, SCALE = [124, 116, 104], [0.01712, 0.01751, 0.01743]


def storage(folder: Path) -> None:
    """The sizes of the files, and how far MiniLM's embeddings of sentences turn."""
    for name in ("minilm", "distilgpt2"):
        source = MODELS[name].path
        for precision in ("fp16", "bf16", "int8"):
            path = graphkiln.compile(source, folder / "m.kiln", precision=precision, fallback=False)
            line = f"{name} {precision}: {path.stat().st_size / source.stat().st_size:.1%} of fp32"
            if name == "minilm":
                line += f", least cosine {_least_cosine(source, path):.6f}"
            print(line, flush=True)


def _least_cosine(source: Path, path: Path) -> float:
    words = Path(hf_hub_download(MODELS["minilm"].origin, "vocab.txt")).read_text("utf-8")
    numbers = {word: number for number, word in enumerate(words.split("\n"))}
    session, model, cosines = onnxruntime.InferenceSession(source), graphkiln.load(path), []
    for sentence in SENTENCES:
        tokens = ["[CLS]", *(w if w in numbers else "[UNK]" for w in sentence.split()), "[SEP]"]
        ids = np.array([[numbers[token] for token in tokens]])
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        [ours], [theirs] = model.run(feeds).values(), session.run(None, feeds)
        ours, theirs = (states[0].mean(axis=0, dtype=float) for states in (ours, theirs))
        cosines.append(ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs))
    return float(np.min(cosines))


def decoding(folder: Path) -> None:
    """distilgpt2 at one token, which reads every weight once and so is bound by memory."""
    model = MODELS["distilgpt2"].resized(1, 1)
    paths = {
        precision: graphkiln.compile(
            model.path, folder / precision, shapes=model.shapes, precision=precision
        )
        for precision in ("fp32", "fp16", "int8")
    }
    for threads in (1, 2):
        runs = {
            p: partial(graphkiln.load(path, threads).run, model.feed()) for p, path in paths.items()
        }
        times = {precision: timing.p50 for precision, timing in race(runs, 3).items()}
        figures = (f"{p} {t * 1e3:.1f} ms ({times['fp32'] / t:.2f}x)" for p, t in times.items())
        print(f"distilgpt2 at sequence 1, {threads} threads: {', '.join(figures)}", flush=True)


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


if __name__ == "__main__":
    parts = {part.__name__: part for part in (storage, decoding, images)}
    if not parts.keys() >= set(sys.argv[1:]):
        sys.exit(f"{__doc__}\nparts: {' '.join(parts)}")
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
