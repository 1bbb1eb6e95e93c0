"""The constant operand of integer_gemm.h."""

from collections.abc import Sequence

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernels.integers.packing import (
    ANY_SIZE,
    MATRIX_ARRAYS,
    pack_matrix,
)
from graphkiln.pipeline.engines.cpu.kernels.tiles.parts import (
    Unpacked,
    joined_scales,
    joined_weights,
    joined_zero_points,
    unpacked,
)
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph.dtypes import FLOAT32, Array
from graphkiln.pipeline.ops.products import Part


def packed_weights(parts: Sequence[Part], target: Target, wide_inputs: bool) -> dict[str, Tensor]:
    """Return the arrays of `kiln_integer_gemm_arguments` that describe B, by their names there."""
    scaled = parts[0].scales is not None
    kinds = MATRIX_ARRAYS | ({"column_scales": (FLOAT32, ANY_SIZE)} if scaled else {})
    return ir.packed_together(kinds, _pack_parts, unpacked(parts), scaled, target, wide_inputs)


def _pack_parts(parts: Unpacked, scaled: bool, target: Target, wide: bool) -> dict[str, Array]:
    scales = joined_scales(parts) if scaled else None
    return pack_integer_weights(
        joined_weights(parts), joined_zero_points(parts), scales, target, wide
    )


def pack_integer_weights(
    matrix: Array,
    zero_points: Array,
    scales: Array | None,
    target: Target,
    wide_inputs: bool = False,
) -> dict[str, Array]:
    """Return the arrays that describe a `[depth, columns]` matrix of int8 or uint8.

    There is one zero point and one scale for the whole matrix, or one for each column.
    """
    columns = matrix.shape[1]
    levels = matrix.astype(np.int16) - zero_points.astype(np.int16).ravel()
    fields = pack_matrix(levels, target, wide_inputs=wide_inputs)
    if scales is not None:
        each = np.broadcast_to(scales.astype(np.float32).ravel(), columns)
        fields["column_scales"] = np.pad(each, (0, -columns % target.panel))
    return fields
