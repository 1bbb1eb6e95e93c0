"""The right operand of bf16_block.h, for constant weights."""

import math
from collections.abc import Sequence

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import BFLOAT16, Array

PANEL, STEP = (c_constant("bf16_block.h", f"BF16_{name}") for name in ("PANEL", "STEP"))


def group_size(target: Target) -> int:
    """Return how many steps of a column lie together."""
    return c_constant("bf16_block.h", "BF16_ARM_GROUP" if target.has("bf16") else "BF16_X86_GROUP")


def packed_matrices(matrices: Sequence[Tensor], target: Target) -> Tensor:
    """Pack `[depth, columns]` matrices side by side."""
    depth, columns = matrices[0].shape[0], dims.total(matrix.shape[1] for matrix in matrices)
    shape = packed_shape(dims.typical(depth), dims.typical(columns), target)
    return ir.packed(BFLOAT16, shape, _pack_side_by_side, list(matrices), target)


def packed_filters(weights: Tensor, target: Target) -> Tensor:
    """Pack the weights of a convolution, `[group, filter, channel, *taps]`."""
    groups, filters, *window = map(dims.typical, weights.shape)
    shape = (groups, *packed_shape(math.prod(window), filters, target))
    return ir.packed(BFLOAT16, shape, pack_filters, weights, target)


def packed_element(panels: Tensor, row: Dim, column: Dim) -> Scalar:
    group = dims.typical(panels.shape[-1])
    return panels[column // PANEL, row // group, column % PANEL, row % group]


def packed_shape(depth: int, columns: int, target: Target) -> tuple[int, ...]:
    group = group_size(target)
    return math.ceil(columns / PANEL), (depth + -depth % STEP) // group, PANEL, group


def pack(matrices: Array, target: Target) -> Array:
    """Round `[..., depth, columns]` of any strides to bfloat16, and lay it out in padded panels."""
    *batch, depth, columns = matrices.shape
    panels, steps, _, group = packed_shape(depth, columns, target)
    padded = np.zeros((*batch, panels * PANEL, steps * group), np.uint16)
    padded[..., :columns, :depth] = _bits(matrices).swapaxes(-1, -2)
    # A group moves as one integer, which is several times as fast.
    groups = padded.view(f"u{2 * group}").reshape(*batch, panels, PANEL, steps)
    packed = np.ascontiguousarray(groups.swapaxes(-1, -2))
    return packed.view(BFLOAT16.numpy).reshape(*batch, panels, steps, PANEL, group)


def pack_filters(weights: Array, target: Target) -> Array:
    by_tap = np.moveaxis(_bits(weights), 2, -1).reshape(*weights.shape[:2], -1)
    return pack(by_tap.view(BFLOAT16.numpy).swapaxes(1, 2), target)


def _pack_side_by_side(matrices: Sequence[Array], target: Target) -> Array:
    return pack(matrices[0] if len(matrices) == 1 else np.concatenate(matrices, axis=1), target)


def _bits(array: Array) -> Array:
    return array.astype(BFLOAT16.numpy, copy=False).view(np.uint16)
