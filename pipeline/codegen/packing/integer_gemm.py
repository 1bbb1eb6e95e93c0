"""The constant operand of kernels/integer_gemm.h."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.codegen.targets import Target

_WORD_LIMIT = 128  # 255 times this much still fits 16 bits.
_MOST_CROWDED = 0.1  # Adding steps in twos saves a sixth, less the share of steps that it repeats.

Integers = NDArray[Any]


def pack_integer_weights(
    matrix: NDArray[Any], zero_points: NDArray[Any], scales: NDArray[Any] | None, target: Target
) -> dict[str, NDArray[Any]]:
    """Return the arrays that describe a `[depth, columns]` matrix of int8 or uint8.

    There is one zero point and one scale for the whole matrix, or one for each column.
    """
    depth, columns = matrix.shape
    centred = matrix.astype(np.int16) - zero_points.astype(np.int16).ravel()
    centred = np.pad(centred, ((0, -depth % 8), (0, -columns % target.panel)))
    panels = centred.shape[1] // target.panel
    steps = centred.reshape(len(centred) // 4, 4, panels, target.panel)
    weights, repeats, is_small = [np.empty((0, 4, target.panel), np.int8)], [], []
    for panel in range(panels):
        main = steps[:, :, panel].copy()
        crowded = _crowded_steps(main)
        is_small.append(len(crowded) <= _MOST_CROWDED * len(main))
        moved = crowded if is_small[-1] else crowded[:0]
        all_steps = np.concatenate([main, main[moved]])
        all_steps[moved] = 0
        parts, numbers = _split_steps(all_steps, np.concatenate([np.arange(len(main)), moved]))
        weights.append(parts)
        repeats.append(numbers[len(main) :])
    fields = {
        "weights": _interleaved(np.concatenate(weights)),
        "repeat_starts": np.cumsum([0, *map(len, repeats)], dtype=np.int32),
        "repeats": np.concatenate([np.empty(0, np.int32), *repeats], dtype=np.int32),
        "is_small": np.array(is_small, np.uint8),
        "column_sums": centred.sum(axis=0, dtype=np.int32),
    }
    if scales is not None:
        each = np.broadcast_to(scales.astype(np.float32).ravel(), columns)
        fields["column_scales"] = np.pad(each, (0, -columns % target.panel))
    return fields


def _crowded_steps(steps: Integers) -> Integers:
    """Number the odd steps whose sums would not fit 16 bits beside those of the step before."""
    words = steps.reshape(len(steps) // 2, 2, 2, 2, steps.shape[2])
    sizes, sums = (
        x[:, 0, :, 0] + x[:, 0, :, 1] + x[:, 1, :, 0] + x[:, 1, :, 1] for x in (abs(words), words)
    )
    # This is twice the greater of the positive weights' sum and the negative weights'.
    return 2 * np.flatnonzero((sizes + abs(sums) > 2 * _WORD_LIMIT).any(axis=(1, 2))) + 1


def _split_steps(steps: Integers, numbers: Integers) -> tuple[Integers, Integers]:
    """Split `[step, 4, column]` into parts that cannot saturate, and number all the parts."""
    parts, part_numbers = [], []
    while True:
        too_large = abs(steps[:, 0::2] + steps[:, 1::2]) > _WORD_LIMIT
        large = too_large.any(axis=(1, 2)) | (abs(steps) > 127).any(axis=(1, 2))
        part = steps.astype(np.int8)
        part[large] = steps[large].clip(-_WORD_LIMIT // 2, _WORD_LIMIT // 2)
        parts.append(part)
        part_numbers.append(numbers)
        if not large.any():
            return np.concatenate(parts), np.concatenate(part_numbers)
        steps, numbers = steps[large] - part[large], numbers[large]


def _interleaved(steps: Integers) -> Integers:
    """Turn `[step, 4, column]` into `[step, column, 4]`, faster than NumPy's transposing copy."""
    return np.stack([steps[:, n] for n in range(4)], axis=-1)
