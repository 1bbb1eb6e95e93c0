"""The constant operand of kernels/integer_gemm.h."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.codegen.targets import Target

_PAIR_LIMIT = 128  # 255 times this much still fits 16 bits.


def pack_integer_weights(
    matrix: NDArray[Any], zero_points: NDArray[Any], scales: NDArray[Any] | None, target: Target
) -> dict[str, NDArray[Any]]:
    """Return the arrays that describe a `[depth, columns]` matrix of int8 or uint8.

    There is one zero point and one scale for the whole matrix, or one for each column.
    """
    depth, columns = matrix.shape
    centred = matrix.astype(np.int16) - zero_points.astype(np.int16).ravel()
    centred = np.pad(centred, ((0, -depth % 4), (0, -columns % target.panel)))
    steps = centred.reshape(len(centred) // 4, 4, centred.shape[1] // target.panel, target.panel)
    panels = [_split_steps(panel) for panel in steps.transpose(2, 0, 3, 1)]
    fields = {
        "weights": np.concatenate([np.empty(0, np.int8), *(w.ravel() for w, _ in panels)]),
        "repeat_starts": np.cumsum([0, *(len(r) for _, r in panels)], dtype=np.int32),
        "repeats": np.array([step for _, repeats in panels for step in repeats], np.int32),
        "column_sums": centred.sum(axis=0, dtype=np.int32),
    }
    if scales is not None:
        each = np.broadcast_to(scales.astype(np.float32).ravel(), columns)
        fields["column_scales"] = np.pad(each, (0, -columns % target.panel))
    return fields


def _split_steps(steps: NDArray[np.int16]) -> tuple[NDArray[np.int8], list[int]]:
    """Split `[step, column, 4]` into parts that cannot saturate, and number the repeated steps."""
    parts = []
    repeats: list[int] = []
    numbers = np.arange(len(steps))
    while True:
        first, second = steps[..., 0::2], steps[..., 1::2]
        too_large = (abs(first + second) > _PAIR_LIMIT) | (
            np.maximum(abs(first), abs(second)) > 127
        )
        large = too_large.any(axis=(1, 2))
        part = steps.copy()
        part[large] = steps[large].clip(-_PAIR_LIMIT // 2, _PAIR_LIMIT // 2)
        parts.append(part.astype(np.int8))
        if not large.any():
            return np.concatenate(parts), repeats
        steps, numbers = steps[large] - part[large], numbers[large]
        repeats += numbers.tolist()
