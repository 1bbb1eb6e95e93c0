"""The constant operand of integer_gemm.h."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernel_files import c_enum
from graphkiln.pipeline.engines.cpu.kernels.tiles.parts import (
    Unpacked,
    joined_scales,
    joined_weights,
    joined_zero_points,
    unpacked,
)
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT8, INT32, UINT8, Array
from graphkiln.pipeline.ops.products import Part

_WORD_LIMIT = 128  # 255 times this much still fits 16 bits.
_MOST_CROWDED = 0.1  # Adding steps in twos saves a sixth, less the share of steps that it repeats.
_MOST_REPEATED = 0.4  # Steps of words take so many more instructions than steps of bytes.
_MOST_REPEATED_FOR_DOTS = 0.03  # Adding steps in twos helps only the few CPUs that lack VNNI.
_ANY_SIZE = (2,)  # Stands for the shape of an array that only a kernel reads.
_NO_STEPS = np.empty(0, np.int64)

Steps = c_enum("integer_gemm.h", "kiln_integer_steps", "_STEPS")


@dataclass(frozen=True)
class _Panel:
    kind: int  # One of `Steps`.
    weights: Array  # [step, element, column], with the repeats last.
    repeats: Array


def packed_weights(parts: Sequence[Part], target: Target) -> dict[str, Tensor]:
    """Return the arrays of `kiln_integer_gemm_arguments` that describe B, by their names there."""
    scaled = parts[0].scales is not None
    types = {"weights": INT8, "repeat_starts": INT32, "repeats": INT32, "column_sums": INT32}
    types |= {"step_kinds": UINT8} | ({"column_scales": FLOAT32} if scaled else {})
    kinds = {name: (dtype, _ANY_SIZE) for name, dtype in types.items()}
    return ir.packed_together(kinds, _pack_parts, unpacked(parts), scaled, target)


def _pack_parts(parts: Unpacked, scaled: bool, target: Target) -> dict[str, Array]:
    scales = joined_scales(parts) if scaled else None
    return pack_integer_weights(joined_weights(parts), joined_zero_points(parts), scales, target)


def pack_integer_weights(
    matrix: Array, zero_points: Array, scales: Array | None, target: Target
) -> dict[str, Array]:
    """Return the arrays that describe a `[depth, columns]` matrix of int8 or uint8.

    There is one zero point and one scale for the whole matrix, or one for each column.
    """
    depth, columns = matrix.shape
    centred = matrix.astype(np.int16) - zero_points.astype(np.int16).ravel()
    centred = np.pad(centred, ((0, -depth % 8), (0, -columns % target.panel)))
    strips = [centred[:, n : n + target.panel] for n in range(0, columns, target.panel)]
    may_dot = target.may_have("avx512_vnni")
    panels = [_for_dots(strip) for strip in strips] if may_dot else _for_saturation(strips)
    fields = {
        "weights": _joined([_interleaved(panel.weights) for panel in panels], np.int8),
        "repeat_starts": np.cumsum([0, *(len(panel.repeats) for panel in panels)], dtype=np.int32),
        "repeats": _joined([panel.repeats for panel in panels], np.int32),
        "step_kinds": np.array([panel.kind for panel in panels], np.uint8),
        "column_sums": centred.sum(axis=0, dtype=np.int32),
    }
    if scales is not None:
        each = np.broadcast_to(scales.astype(np.float32).ravel(), columns)
        fields["column_scales"] = np.pad(each, (0, -columns % target.panel))
    return fields


def _for_saturation(strips: Sequence[Array]) -> list[_Panel]:
    panels = [_in_bytes(strip) for strip in strips]
    repeats, steps = sum(len(panel.repeats) for panel in panels), sum(map(len, strips)) / 4
    return panels if repeats <= _MOST_REPEATED * steps else [_in_words(strip) for strip in strips]


def _for_dots(strip: Array) -> _Panel:
    main = strip.reshape(-1, 4, strip.shape[1])
    if len(_crowded_steps(main)) <= _MOST_REPEATED_FOR_DOTS * len(main):
        return _in_bytes(strip)
    return _panel(Steps.FULL, main)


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


def _panel(kind: int, main: Array, moved: Array = _NO_STEPS) -> _Panel:
    """Split steps into parts that fit int8 and cannot saturate. The `moved` go to the repeats."""
    numbers = np.concatenate([np.arange(len(main)), moved])
    steps = main[numbers]
    steps[moved] = 0
    saturates = kind in (Steps.BYTE, Steps.DOUBLE)
    parts, part_numbers = [], []
    limit = _WORD_LIMIT // 2 if saturates else 127
    while True:
        part = steps.astype(np.int8)
        large = (part != steps).any(axis=(1, 2))
        if saturates:
            large |= (abs(steps[:, 0::2] + steps[:, 1::2]) > _WORD_LIMIT).any(axis=(1, 2))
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
