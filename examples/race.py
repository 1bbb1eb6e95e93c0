"""Run the models that batch.yaml built beside ONNX Runtime: `python race.py out/minilm`."""

import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import graphkiln

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

SHAPES = {"query": (1, 32), "passage": (1, 128), "any": (3, 50)}


def median_milliseconds(*runs, rounds=21):
    """Time the runs in turn, so that a busy machine slows them alike."""
    times = [[] for _ in runs]
    for _ in range(rounds):
        for run, seconds in zip(runs, times, strict=True):
            started = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - started)
    return [1e3 * statistics.median(seconds) for seconds in times]


def main(folder):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(source, settings)

    print("\nMiniLM on one thread")
    print(f"{'profile':9}{'shape':8}{'GraphKiln':>11}{'ONNX Runtime':>14}{'speed':>8}{'error':>8}")
    for profile, shape in SHAPES.items():
        model = graphkiln.load(folder / f"{profile}-fp32-host.kiln", threads=1)
        ids = np.random.default_rng(0).integers(1000, 30000, shape)
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        [got], [expected] = model.run(feeds).values(), session.run(None, feeds)
        error = np.abs(got - expected).max() / np.abs(expected).max()
        ours, theirs = median_milliseconds(
            partial(model.run, feeds), partial(session.run, None, feeds)
        )
        size = f"{shape[0]}x{shape[1]}"
        print(
            f"{profile:9}{size:8}{ours:8.1f} ms{theirs:11.1f} ms{theirs / ours:7.2f}x{error:8.0e}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
