"""Sizes that come from a tensor's values."""

from graphkiln.pipeline.codegen.ir.functions import lookup, reduce_sum, scan, where
from graphkiln.pipeline.codegen.ir.knowledge import read_ints, require_all
from graphkiln.pipeline.codegen.ir.scalars import Scalar, scalar
from graphkiln.pipeline.codegen.ir.tensor import Assembly, Index, Tensor
from graphkiln.pipeline.codegen.ir.trace import require
from graphkiln.pipeline.codegen.ir.views import narrow
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Expr, Holds, Symbol
from graphkiln.pipeline.graph.dtypes import INT64
from graphkiln.pipeline.graph.terms import walk


def as_size(size: Dim, what: str) -> Dim:
    """Require a number not to be negative, and return it in a form fit for a shape."""
    require(size, f"{what} is negative")
    return size if is_computed_size(size) else dims.maximum(size, 0)


def is_computed_size(number: Dim) -> bool:
    """Tell a size, or plain arithmetic on sizes, from a number that may mean something else.

    The size after a window, such as `n // 5 - 1`, is negative only where an earlier check fails.
    It must keep its form, or it would no longer be seen to equal the size that it came from.
    """
    if dims.low(number) >= 0 or isinstance(number, int):
        return dims.low(number) >= 0
    terms = list(walk([number], stop=lambda term: isinstance(term, Expr) and term.low >= 0))
    signed = any(isinstance(term, Symbol) and term.low < 0 for term in terms)
    return not signed and not any(isinstance(term, Holds) for term in terms)


def read_size(length: Tensor) -> Dim:
    """Return the one element of a tensor of floats as a size, without its fraction."""
    limit = dims.MAX_SIZE + 1
    require_all((length >= 0) & (length < limit), f"a computed size is not from 0 to {limit - 1}")
    return read_ints(length.cast(INT64), 0, limit - 1)[0]


def true_positions(flags: Tensor) -> Tensor:
    """Return the positions at which a vector of booleans is true, in order."""
    ones = flags.cast(INT64)
    (count,) = read_ints(reduce_sum(ones), 0, min(dims.high(flags.size), 2**63 - 1))
    ranks = scan("add", ones, 0)
    # One more slot, in front, takes the positions that are false.
    slots = Assembly(INT64, [count + 1])

    def store(i: Dim) -> tuple[Index, Scalar]:
        return (lookup(where(flags[i], ranks[i], 0), count + 1),), scalar(i, INT64)

    slots.write(flags.shape, store, ordered=True)
    return narrow(slots, 0, 1, count)
