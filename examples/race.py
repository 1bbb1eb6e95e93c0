"""Run MiniLM in three ways, on one thread: `python race.py MINILM.kiln PASSAGES.npz`."""

import os
import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download

import graphkiln

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

PASSAGES_IN_A_TURN = 8


def open_sessions(compiled):
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    return {
        "onnxruntime.InferenceSession": onnxruntime.InferenceSession(source, settings),
        "graphkiln.InferenceSession": graphkiln.InferenceSession(source, settings),
        "graphkiln compile --precision auto": graphkiln.InferenceSession(compiled, settings),
    }


def race(sessions, feeds):
    """Return each session's times and outputs. They take turns, so a busy machine slows all."""
    seconds, outputs = {name: [] for name in sessions}, {name: [] for name in sessions}
    for first in range(0, len(feeds), PASSAGES_IN_A_TURN):
        for name, session in sessions.items():
            for feed in feeds[first : first + PASSAGES_IN_A_TURN]:
                started = time.perf_counter()
                outputs[name] += session.run(None, feed)
                seconds[name].append(time.perf_counter() - started)
    return seconds, outputs


def cosine_error(got, expected):
    """Return one minus the least cosine between two embeddings of the same token."""
    got, expected = np.array(got, float), np.array(expected, float)
    lengths = np.linalg.norm(got, axis=-1) * np.linalg.norm(expected, axis=-1)
    return max(0, 1 - (np.vecdot(got, expected) / lengths).min())


def main(compiled, passages):
    data = dict(np.load(passages))
    count, tokens = data["input_ids"].shape
    feeds = [{name: rows[[n]] for name, rows in data.items()} for n in range(count)]
    seconds, outputs = race(open_sessions(compiled), feeds)

    print(f"\nMiniLM on one thread, on {count} passages of {tokens} tokens from {passages}")
    print(f"{'':35}{'median':>10}{'speed':>8}{'cosine error':>14}")
    peer = "onnxruntime.InferenceSession"
    for name in seconds:
        median, error = np.median(seconds[name]), cosine_error(outputs[name], outputs[peer])
        speed = np.median(seconds[peer]) / median
        print(f"{name:35}{1e3 * median:7.1f} ms{speed:7.2f}x{error:14.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
