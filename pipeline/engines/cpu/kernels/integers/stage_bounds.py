"""What integer_short.h must know of the weights: `kiln_stage_bounds`."""

import numpy as np

from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.graph.dtypes import Array

STAGE_DEPTH = c_constant("integer_short.h", "STAGE_BYTES")
_LARGEST_WORD = 2**15 - 1


def stage_bounds(matrix: Array, panel: int, *, may_saturate: bool) -> Array:
    """Return `[panel, stage, member]` for an int16 matrix of whole stages and whole panels.

    The norms also hold for weights that are nearer to zero, as splitting leaves them.
    """
    stages, columns = len(matrix) // STAGE_DEPTH, matrix.shape[1]
    # A lane takes one half of each step. Its positive and negative weights are counted apart.
    steps = matrix.reshape(stages, STAGE_DEPTH // 4, 2, 2, columns).transpose(1, 3, 0, 2, 4)
    squares = np.zeros((2, stages, 2, columns), np.int32)
    pair_sums = np.zeros((stages, 2, columns), np.int16)
    for pair in steps:
        for side, sizes in enumerate([np.maximum(pair, 0), np.maximum(-pair, 0)]):
            for each in sizes.view(np.uint16):
                squares[side] += each * each
            np.maximum(pair_sums, sizes[0] + sizes[1], out=pair_sums)

    def largest(lanes: Array) -> Array:
        by_panel = lanes.max(axis=1).reshape(stages, columns // panel, panel)
        return np.asarray(by_panel.max(axis=2).T)

    norms = [np.ceil(np.sqrt(largest(x))) for x in (squares.sum(axis=0), squares.max(axis=0))]
    tops = np.minimum(_LARGEST_WORD // np.maximum(largest(pair_sums) * may_saturate, 1), 255)
    return np.stack([*norms, tops], axis=-1).astype(np.uint16)
