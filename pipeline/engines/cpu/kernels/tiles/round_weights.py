"""Round weights, as in counts and hand-made filters. Their plain sums are often exact."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphkiln.pipeline.graph.dtypes import Array

_UNIT = 2.0**-12  # Enough for a 7x7 binomial filter. Trained weights are finer, even narrow.
_FIRST_LOOK = 8  # Entries, which rule out nearly every trained column.


def are_round(numbers: ArrayLike) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        return np.equal(np.fmod(np.asarray(numbers, np.float32), _UNIT), 0)


def has_round_column(matrix: Array, scales: Array | None) -> bool:
    """Tell whether a column of `[depth, columns]` is round, and not all zeros.

    Bytes stand for themselves times their column's scale. Floats are judged without it, since it
    may come from a later operator that rounds an exact sum.
    """
    suspects = are_round(matrix[:_FIRST_LOOK]).all(axis=0)
    if matrix.dtype == np.int8 and scales is not None:
        suspects &= are_round(scales)
    columns = matrix[:, suspects]
    return bool((are_round(columns).all(axis=0) & (columns != 0).any(axis=0)).any())
