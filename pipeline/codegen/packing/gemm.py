"""The constant operand of kernels/gemm.h."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.codegen.packing.panels import pack_panels
from graphkiln.pipeline.codegen.targets import Target

# Below these, packing the other operand costs more than fast arithmetic saves.
_FAST_DEPTH = 128
_FAST_COLUMNS = 128
_FAST_DEPTH_UNIT = 16
_LEAST_SPREAD = 0.25  # Gaussian columns have 0.8; an identity of depth 128 has 0.09.
_FAINT = 1 / 64  # Of a column's root mean square. One Gaussian entry in 80 is below it.
_MOST_EXCESS = 128  # Of paired steps, over a typical result. It gives an error near 2e-5.
_CHUNK = 128  # Columns, so that NumPy's passes over them stay in the cache.

Floats = NDArray[np.float32]


class Storage(IntEnum):
    """Numbered like `kiln_storage`."""

    FP32 = 0
    FP16 = 1
    BF16 = 2
    INT8 = 3


STORAGES = {
    "float32": Storage.FP32,
    "float16": Storage.FP16,
    "bfloat16": Storage.BF16,
    "int8": Storage.INT8,
}


@dataclass(frozen=True)
class PackedMatrix:
    """The fields of `kiln_gemm_arguments` that describe B, under their names there."""

    depth: int
    columns: int
    weights: NDArray[Any]
    storage: Storage = Storage.FP32
    column_scales: Floats | None = None
    widening_scales: Floats | None = None
    depth_energies: Floats | None = None

    def fields(self) -> dict[str, int | NDArray[Any]]:
        """Return the fields that are present: integers, and arrays to point at."""
        return {
            name: value if isinstance(value, np.ndarray) else int(value)
            for name, value in vars(self).items()
            if value is not None
        }


def may_be_fast(depth: int, columns: int, plain_arithmetic: bool) -> bool:
    """Tell whether a matrix is packed with the scales and energies that fast arithmetic needs."""
    large = depth >= _FAST_DEPTH and columns >= _FAST_COLUMNS and depth % _FAST_DEPTH_UNIT == 0
    return large and not plain_arithmetic


def pack_weights(
    matrix: NDArray[Any],
    target: Target,
    *,
    plain_arithmetic: bool = False,
    column_scales: Floats | None = None,
) -> PackedMatrix:
    """Pack a `[depth, columns]` matrix of any strides, keeping its type and its exact values.

    It is float32, float16, bfloat16 or int8, and stands for `matrix * column_scales`.
    """
    depth, columns = matrix.shape
    storage = STORAGES[matrix.dtype.name]
    if not may_be_fast(depth, columns, plain_arithmetic):
        scales = None if column_scales is None else _padded(column_scales, target.panel)
        return PackedMatrix(depth, columns, pack_panels(matrix, target.panel), storage, scales)

    unbalanced = np.ones(columns, np.float32), np.full(depth, -1, np.float32)
    norms, energies = _measure(matrix, target) or unbalanced
    width = 2 * target.panel  # Fast arithmetic takes panels two at a time.
    factors = _padded(1 / _divisors(norms), width)
    weights = np.zeros((len(factors) // target.panel, depth, target.panel), matrix.dtype)
    for start in range(0, columns, _CHUNK):
        chunk = matrix[:, start : start + _CHUNK]
        if storage == Storage.FP32:
            chunk = chunk * factors[start : start + chunk.shape[1]]
        panels = pack_panels(chunk, target.panel)
        weights[start // target.panel :][: len(panels)] = panels
    return PackedMatrix(
        depth,
        columns,
        weights,
        storage,
        column_scales=_padded(norms if column_scales is None else norms * column_scales, width),
        widening_scales=None if storage == Storage.FP32 else factors,
        depth_energies=energies,
    )


def _measure(matrix: NDArray[Any], target: Target) -> tuple[Floats, Floats] | None:
    """Return a power of two near each column's norm, and each row's energy after dividing by it.

    Returns None for a matrix that must keep plain arithmetic: one that is not finite, or has a
    column whose norm lies in few entries (a filter bank, a selection, an outlier). An input that
    misses those would get a small result with the error of a huge one.
    """
    depth, columns = matrix.shape
    norms = np.zeros(columns, np.float32)
    energies = np.zeros(depth)
    spreads = np.ones(columns)  # The mean magnitude over the root mean square.
    peaks = np.zeros((_FAST_DEPTH_UNIT, columns), np.float32)  # By the row's place in its unit.
    for start in range(0, columns, _CHUNK):
        part = slice(start, start + _CHUNK)
        sizes = np.abs(matrix[:, part].astype(np.float32, order="C"))
        peaks[:, part] = sizes.reshape(-1, *peaks[:, part].shape).max(axis=0)
        largest = peaks[:, part].max(axis=0)
        live = largest > 0
        if not (largest < 2.0**100).all():
            return None
        # Squares neither overflow nor all vanish once the largest entry is near 1.
        exponents = np.maximum(np.frexp(largest)[1], -120)
        sizes *= np.ldexp(np.float32(1), -exponents)
        magnitudes = sizes.sum(axis=0)
        sizes *= sizes
        squares = np.where(live, sizes.sum(axis=0), np.float32(1))
        spreads[part] = np.where(live, magnitudes / np.sqrt(squares * depth), 1)
        roots = np.frexp(squares)[1] // 2
        norms[part] = np.ldexp(live.astype(np.float32), np.maximum(exponents + roots, -126))
        sizes /= squares
        faint = (sizes < _FAINT**2 / depth).sum(axis=0, dtype=np.uint32)
        if (faint[live] > depth // 4).any():
            return None
        energies += sizes.sum(axis=1)
    if np.median(spreads) < _LEAST_SPREAD or not norms.any():
        return None
    if target.may_pair_steps and _swamps_pairs(peaks / _divisors(norms), spreads, depth, target):
        return None
    return norms, (energies / energies.mean()).astype(np.float32)


def _swamps_pairs(peaks: Floats, spreads: NDArray[Any], depth: int, target: Target) -> bool:
    """Tell whether paired steps could carry a product of two weights that dwarfs their sum.

    Paired rows are half a unit apart, and Strassen's method mixes columns that are a panel apart.
    """
    panel = target.panel
    padding = (0, -len(spreads) % (2 * panel))
    halves = np.pad(peaks, ((0, 0), padding)).reshape(2, len(peaks) // 2, -1, 2, panel).max(axis=3)
    least_spreads = np.pad(spreads, padding, constant_values=1).reshape(-1, 2, panel).min(axis=1)
    return bool((halves[0] * halves[1] / least_spreads).max() * depth**0.5 > _MOST_EXCESS)


def _divisors(norms: Floats) -> Floats:
    return np.where(norms > 0, norms, np.float32(1))


def _padded(values: NDArray[Any], unit: int) -> Floats:
    return np.pad(values.astype(np.float32), (0, -len(values) % unit))
