"""The constant operand of integer_band.h: `kiln_integer_matrix`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphkiln.pipeline.engines.cpu.kernel_files import c_constant, c_enum
from graphkiln.pipeline.engines.cpu.kernels.integers.stage_bounds import STAGE_DEPTH, stage_bounds
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph.dtypes import INT8, INT32, UINT8, UINT16, Array

_WORD_LIMIT = 128  # 255 times this much still fits 16 bits.
_MOST_CROWDED = 0.1  # Adding steps in twos saves a sixth, less the share of steps that it repeats.
# Steps of words take 40% more instructions than steps of bytes, but on Zen 5 only 10% more time.
_MOST_REPEATED = 0.2
_MOST_REPEATED_FOR_DOTS = 0.03  # Adding steps in twos helps only the few CPUs that lack VNNI.
_MOST_REPEATED_IN_STAGES = 0.02  # Whole weights lose about as much, to stages taken in words.
# On Zen 3, PP-OCR's smaller layers lost up to 40% by copying and bounding their rows.
_LEAST_STAGED_DEPTH, _LEAST_STAGED_PANELS = 48, 3
_DOTS = ("avx512_vnni", "avx_vnni", "asimddp")
_NO_STEPS = np.empty(0, np.int64)

Steps = c_enum("integer_band.h", "kiln_integer_steps", "_STEPS")

ANY_SIZE = (2,)  # Stands for the shape of an array that only a kernel reads.
MATRIX_ARRAYS = {
    "b.weights": (INT8, ANY_SIZE),
    "b.repeat_starts": (INT32, ANY_SIZE),
    "b.repeats": (INT32, ANY_SIZE),
    "b.step_kinds": (UINT8, ANY_SIZE),
    "b.column_sums": (INT32, ANY_SIZE),
    "b.stage_bounds": (UINT16, ANY_SIZE),
}
"""What `pack_matrix` returns, named as in the arguments of a kernel that calls its matrix `b`."""


@dataclass(frozen=True)
class _Panel:
    kind: int  # One of `Steps`.
    weights: Array  # [step, element, column], with the repeats last.
    repeats: Array
    bounds: Array = field(default_factory=_NO_STEPS.copy)  # Only for integer_short.h.


def may_dot(target: Target) -> bool:
    """Tell whether some of a target's CPUs add four products of bytes in one instruction."""
    return any(map(target.may_have, _DOTS))


def has_dots(target: Target) -> bool:
    return any(map(target.has, _DOTS))


def takes_long_steps(target: Target) -> bool:
    """Tell whether a target's bands run on integer_arm.h, whose steps are eight elements."""
    return target.has("asimddp")


def suits_short_sums(depth: int, columns: int, target: Target) -> bool:
    """Tell whether a target has integer_short.h, and a matrix is large enough to gain by it."""
    is_large = depth >= _LEAST_STAGED_DEPTH and columns >= _LEAST_STAGED_PANELS * target.panel
    return is_large and target.architecture == "x86_64" and not may_dot(target)


def pack_matrix(
    matrix: Array, target: Target, *, in_full: bool = False, wide_inputs: bool = False
) -> dict[str, Array]:
    """Pack a `[depth, columns]` matrix of integers from -255 to 255.

    With `in_full`, no weight is split or moved for the sake of a CPU without dot products.
    `wide_inputs` says that the left operand's bytes usually spread over their whole range, so
    that short sums would gain nothing.
    """
    depth, columns = matrix.shape
    may_stage = suits_short_sums(depth, columns, target) and not (in_full or wide_inputs)
    staged = _in_stages(matrix, target) if may_stage else []
    panels = staged or _in_steps(matrix, target, in_full)
    spare_steps = c_constant("integer_amx.h", "AMX_STEPS") * target.may_have("amx_tile")
    weights = [_interleaved(panel.weights) for panel in panels]
    arrays = (
        _joined([*weights, np.zeros(spare_steps * 4 * target.panel, np.int8)], np.int8),
        np.cumsum([0, *(len(panel.repeats) for panel in panels)], dtype=np.int32),
        _joined([panel.repeats for panel in panels], np.int32),
        np.array([panel.kind for panel in panels], np.uint8),
        np.pad(matrix.sum(axis=0, dtype=np.int32), (0, -columns % target.panel)),
        _joined([panel.bounds.ravel() for panel in staged], np.uint16),
    )
    return dict(zip(MATRIX_ARRAYS, arrays, strict=True))


def _padded(matrix: Array, depth_unit: int, target: Target) -> Array:
    depth, columns = matrix.shape
    padded = np.zeros((depth + -depth % depth_unit, columns + -columns % target.panel), np.int16)
    padded[:depth, :columns] = matrix
    return padded


def _strips(matrix: Array, target: Target) -> list[Array]:
    return [matrix[:, n : n + target.panel] for n in range(0, matrix.shape[1], target.panel)]


def _in_stages(matrix: Array, target: Target) -> list[_Panel]:
    """Return the panels for integer_short.h, or none if they would repeat too many steps."""
    padded = _padded(matrix, STAGE_DEPTH, target)
    steps = [strip.reshape(-1, 4, target.panel) for strip in _strips(padded, target)]
    count = sum(map(len, steps))
    split = sum(int(_may_saturate(each).sum()) for each in steps)
    fits_bytes = int(padded.min()) >= -128 and int(padded.max()) <= 127
    is_whole = fits_bytes and split > _MOST_REPEATED_IN_STAGES * count
    panels = [_panel(Steps.FULL if is_whole else Steps.SAFE, each) for each in steps]
    if sum(len(panel.repeats) for panel in panels) > _MOST_REPEATED * count:
        return []
    bounds = stage_bounds(padded, target.panel, may_saturate=is_whole)
    return [replace(panel, bounds=each) for panel, each in zip(panels, bounds, strict=True)]


def _in_steps(matrix: Array, target: Target, in_full: bool) -> list[_Panel]:
    strips = _strips(_padded(matrix, 8, target), target)
    if takes_long_steps(target):
        return [_in_long_steps(strip, target) for strip in strips]
    if in_full or has_dots(target):
        return [_in_full(strip) for strip in strips]
    if may_dot(target):
        return [_for_dots(strip) for strip in strips]
    return _for_saturation(strips)


def _for_saturation(strips: Sequence[Array]) -> list[_Panel]:
    panels = [_in_bytes(strip) for strip in strips]
    repeats, steps = sum(len(panel.repeats) for panel in panels), sum(map(len, strips)) / 4
    return panels if repeats <= _MOST_REPEATED * steps else [_in_words(strip) for strip in strips]


def _for_dots(strip: Array) -> _Panel:
    main = strip.reshape(-1, 4, strip.shape[1])
    if len(_crowded_steps(main)) <= _MOST_REPEATED_FOR_DOTS * len(main):
        return _in_bytes(strip)
    return _in_full(strip)


def _in_full(strip: Array) -> _Panel:
    return _panel(Steps.FULL, strip.reshape(-1, 4, strip.shape[1]))


def _in_long_steps(strip: Array, target: Target) -> _Panel:
    panel = _panel(Steps.LONG, strip.reshape(-1, 8, target.panel))
    adjacent = 8 if target.has("i8mm") else 4  # The elements of a column that lie together.
    return replace(panel, weights=panel.weights.reshape(-1, adjacent, target.panel))


def _in_bytes(strip: Array) -> _Panel:
    main = strip.reshape(-1, 4, strip.shape[1])
    crowded = _crowded_steps(main)
    if len(crowded) <= _MOST_CROWDED * len(main):
        return _panel(Steps.DOUBLE, main, crowded)
    return _panel(Steps.BYTE, main)


def _in_words(strip: Array) -> _Panel:
    return _panel(Steps.WORD, strip.reshape(-1, 2, strip.shape[1]))


def _crowded_steps(steps: Array) -> Array:
    """Number the odd steps whose sums would not fit 16 bits beside those of the step before."""
    words = steps.reshape(len(steps) // 2, 2, 2, 2, steps.shape[2])
    sizes, sums = (
        x[:, 0, :, 0] + x[:, 0, :, 1] + x[:, 1, :, 0] + x[:, 1, :, 1] for x in (abs(words), words)
    )
    # This is twice the greater of the positive weights' sum and the negative weights'.
    return 2 * np.flatnonzero((sizes + abs(sums) > 2 * _WORD_LIMIT).any(axis=(1, 2))) + 1


def _may_saturate(steps: Array) -> Array:
    return np.asarray((abs(steps[:, 0::2] + steps[:, 1::2]) > _WORD_LIMIT).any(axis=(1, 2)))


def _panel(kind: int, main: Array, moved: Array = _NO_STEPS) -> _Panel:
    """Split steps into parts that fit int8 and cannot saturate. The `moved` go to the repeats."""
    numbers = np.concatenate([np.arange(len(main)), moved])
    steps = main[numbers]
    steps[moved] = 0
    saturates = kind in (Steps.BYTE, Steps.DOUBLE, Steps.SAFE)
    parts, part_numbers = [], []
    limit = _WORD_LIMIT // 2 if saturates else 127
    while True:
        part = steps.astype(np.int8)
        large = (part != steps).any(axis=(1, 2))
        if saturates:
            large |= _may_saturate(steps)
        part[large] = steps[large].clip(-limit, limit)
        parts.append(part)
        part_numbers.append(numbers)
        if not large.any():
            return _Panel(kind, np.concatenate(parts), np.concatenate(part_numbers)[len(main) :])
        steps, numbers = steps[large] - part[large], numbers[large]


def _interleaved(steps: Array) -> Array:
    """Put each step's columns outside its elements, faster than NumPy's transposing copy."""
    return np.stack([steps[:, n] for n in range(steps.shape[1])], axis=-1).ravel()


def _joined(arrays: Sequence[Array], dtype: type[np.generic]) -> Array:
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)
