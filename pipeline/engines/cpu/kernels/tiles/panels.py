"""The layout in which the micro-kernel (tile.h) reads its right operand."""

import numpy as np

from graphkiln.pipeline.graph.dtypes import Array


def pack_panels(matrices: Array, panel: int) -> Array:
    """Turn `[..., depth, columns]` into `[..., panels, depth, panel]`, padded with zeros.

    Any strides will do: the data is copied once.
    """
    *batch, depth, columns = matrices.shape
    whole, rest = divmod(columns, panel)
    packed = np.empty((*batch, whole + bool(rest), depth, panel), matrices.dtype)
    split = matrices[..., : whole * panel].reshape(*batch, depth, whole, panel)
    packed[..., :whole, :, :] = split.swapaxes(-3, -2)
    if rest:
        packed[..., whole, :, :rest] = matrices[..., whole * panel :]
        packed[..., whole, :, rest:] = 0
    return packed
