"""The constant operand of kernels/integer_gemm.h."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.codegen.packing.panels import pack_panels
from graphkiln.pipeline.codegen.targets import Target


def pack_integer_weights(
    matrix: NDArray[Any], zero_points: NDArray[Any], scales: NDArray[Any] | None, target: Target
) -> dict[str, int | NDArray[Any]]:
    """Return the fields that describe a `[depth, columns]` matrix of int8 or uint8.

    There is one zero point and one scale for the whole matrix, or one for each column.
    """
    depth, columns = matrix.shape
    padding = -columns % target.panel
    zeros = np.broadcast_to(zero_points.astype(np.int16).ravel(), columns)
    if matrix.dtype == np.uint8:
        matrix, zeros = (matrix ^ np.uint8(0x80)).view(np.int8), zeros - np.int16(128)
    steps = np.pad(matrix, ((0, -depth % 4), (0, 0))).view(np.uint8)
    pairs = steps[0::2] | steps[1::2].astype("<u2") << 8
    fields: dict[str, int | NDArray[Any]] = {
        "depth": depth,
        "columns": columns,
        "weights": pack_panels(pairs, target.panel).view(np.int8),
        "zero_points": np.pad(zeros, (0, padding)).repeat(2),
    }
    if scales is not None:
        each = np.broadcast_to(scales.astype(np.float32).ravel(), columns)
        fields["column_scales"] = np.pad(each, (0, padding))
    return fields
