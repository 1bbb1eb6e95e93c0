"""Which factors may be moved or merged without a rounding that a model could notice.

A sum of products with trained weights is rounded in any order, so a factor after it may go into
the weights. With round weights, as in counts, selections and hand-made filters, the sum is often
exact, and a Floor or an Equal after the factor relies on the one rounding that the model asks for.
"""

import numpy as np
from numpy.typing import ArrayLike

from graphkiln.pipeline.engines.cpu.kernels.tiles.round_weights import are_round
from graphkiln.pipeline.graph.model import Value

_FIRST_LOOK = 64  # Elements, which tell most trained weights apart without reading them all.
_LARGE_SHIFT = 1024


def is_power_of_two(numbers: ArrayLike) -> bool:
    """Tell whether multiplying or dividing by each number is exact, and keeps a zero's sign."""
    return bool((np.frexp(numbers)[0] == 0.5).all())


def is_round(numbers: ArrayLike) -> bool:
    return bool(are_round(numbers).all())


def may_sum_exactly(*factors: Value | None) -> bool:
    """Tell whether weights, and the scales that they have, are round for all that is known."""
    arrays = [value.constant.array() for value in factors if value and value.constant]
    return all(map(is_round, [*(array.flat[:_FIRST_LOOK] for array in arrays), *arrays]))


def is_large_shift(term: Value) -> bool:
    """Tell whether adding a constant rounds a value, which models do on purpose: (x + c) - c.

    Such an addition may be neither moved nor merged with another.
    """
    weight = term.constant
    return weight is not None and bool(abs(weight.array()).max(initial=0) >= _LARGE_SHIFT)
