"""The constant operand of kernels/gemm.h."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.engines.cpu.kernels.gemm import strassen
from graphkiln.pipeline.engines.cpu.kernels.tiles.panels import pack_panels
from graphkiln.pipeline.engines.cpu.targets import Target

# Below these, packing the other operand costs more than fast arithmetic saves.
_FAST_DEPTH = 128
_FAST_COLUMNS = 128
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
    least_weights: Floats | None = None

    def fields(self) -> dict[str, int | NDArray[Any]]:
        """Return the fields that are present: integers, and arrays to point at."""
        return {
            name: value if isinstance(value, np.ndarray) else int(value)
            for name, value in vars(self).items()
            if value is not None
        }


def may_be_fast(depth: int, columns: int, plain_arithmetic: bool) -> bool:
    """Tell whether a matrix is packed with the scales and bounds that fast arithmetic needs."""
    large = depth >= _FAST_DEPTH and columns >= _FAST_COLUMNS and depth % strassen.DEPTH_UNIT == 0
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

    survey = strassen.survey(matrix, column_scales, target)
    norms = survey.norms
    width = 2 * target.panel  # Fast arithmetic takes panels two at a time.
    factors = _padded(1 / survey.divisors, width)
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
        least_weights=survey.least_weights,
    )


def _padded(values: NDArray[Any], unit: int) -> Floats:
    return np.pad(values.astype(np.float32), (0, -len(values) % unit))
