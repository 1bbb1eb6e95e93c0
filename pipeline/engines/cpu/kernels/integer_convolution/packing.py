"""The weights of integer_convolution.h and integer_depthwise.h. Their zero points are gone."""

from collections.abc import Sequence

import numpy as np

from graphkiln.pipeline.engines.cpu.kernels.integers.packing import pack_matrix
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph.dtypes import Array

_MOST_COLOURS = 4  # A picture's bytes fill their range. Most of a later layer's are near zero.


def pack_filters(
    weights: Array, merged: int, runs: int, in_full: bool, target: Target
) -> dict[str, Array]:
    """Pack `[group, filter, channel, *taps]`, whose windows are read in so many runs.

    Every `merged` groups become one, in which a filter has zeros for the others' channels.
    """
    groups, filters, channels = weights.shape[:3]
    by_tap = weights.reshape(groups // merged, merged, filters, channels, -1)
    taps, columns = by_tap.shape[-1], merged * filters
    shape = (taps, merged, channels, groups // merged, columns + -columns % target.panel)
    blocks = np.zeros(shape, weights.dtype)
    for n in range(merged):
        blocks[:, n, :, :, n * filters : (n + 1) * filters] = by_tap[:, n].transpose(3, 2, 0, 1)
    by_run = blocks.reshape(runs, -1, shape[-2] * shape[-1])
    if spare := -by_run.shape[1] % 4:
        by_run = np.pad(by_run, ((0, 0), (0, spare), (0, 0)))
    matrix, is_picture = by_run.reshape(-1, by_run.shape[-1]), groups * channels <= _MOST_COLOURS
    return pack_matrix(matrix, target, in_full=in_full, wide_inputs=is_picture)


def depthwise_steps(taps: Sequence[int], dilations: Sequence[int], lane: int) -> list[list[int]]:
    """Cover a window of two axes with runs of `lane` pixels, and return where each starts."""
    across = -(-lane // dilations[1])  # The taps that one run reaches.
    return [
        [y * dilations[0], x * dilations[1]]
        for y in range(taps[0])
        for x in range(0, taps[1], across)
    ]


def pack_depthwise(weights: Array, dilations: Sequence[int], lane: int) -> dict[str, Array]:
    """Pack `[channel, height, width]` for lanes that hold 4 pixels as bytes, or 2 as words."""
    channels, height, width = weights.shape
    reached = range(0, lane, dilations[1])
    padded = np.pad(weights, ((0, 0), (0, 0), (0, -width % len(reached))))
    runs = padded.reshape(channels, -1, len(reached)).swapaxes(0, 1)
    lanes = np.zeros((len(runs), channels, lane), np.int8 if lane == 4 else np.int16)
    lanes[..., [lane - 1 - place for place in reached]] = runs
    return {
        "step_places": np.array(depthwise_steps((height, width), dilations, lane), np.int32),
        "weights": lanes.view(np.int32),
        "column_sums": weights.sum(axis=(1, 2), dtype=np.int32),
    }
