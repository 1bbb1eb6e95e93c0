"""What a lowering can learn of its inputs' values, now or at run time, and sizes made of them."""

from graphkiln.pipeline.codegen.ir.calls import Bind
from graphkiln.pipeline.codegen.ir.evaluate import MAX_SYMBOLIC_ELEMENTS, NotKnown, evaluate
from graphkiln.pipeline.codegen.ir.functions import lookup, reduce_min, reduce_sum, scan, where
from graphkiln.pipeline.codegen.ir.scalars import Scalar, scalar
from graphkiln.pipeline.codegen.ir.tensor import Assembly, Index, Tensor
from graphkiln.pipeline.codegen.ir.trace import Unsupported, current_trace, require
from graphkiln.pipeline.codegen.ir.views import narrow
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Expr, Holds, Symbol
from graphkiln.pipeline.graph.dtypes import INT64, Array
from graphkiln.pipeline.graph.terms import walk

_MAX_READ_ELEMENTS = 1 << 10


def known(tensor: Tensor) -> Array | None:
    """Return a tensor's elements if they are constants."""
    try:
        array = evaluate(tensor)
    except NotKnown:
        return None
    if array.dtype == object and dims.static(array.flat) is None:
        return None
    return array.astype(tensor.dtype.numpy, copy=False)


def may_be_sizes(tensor: Tensor) -> bool:
    if tensor.dtype.is_float or tensor.dtype.wide is not tensor.dtype:
        return False
    return isinstance(size := tensor.size, int) and size <= MAX_SYMBOLIC_ELEMENTS


def known_elements(tensor: Tensor) -> tuple[Dim | None, ...] | None:
    """Return an integer tensor's elements, flat, with None for each that is not known."""
    try:
        flat = evaluate(tensor).reshape(-1)
    except NotKnown:
        return None
    return tuple(flat) if flat.dtype == object else tuple(map(int, flat))


def constant_ints(tensor: Tensor, what: str) -> list[int]:
    """Return the elements of a tensor that decides a rank or an axis, or decline the node."""
    array = known(tensor)
    if array is None:
        raise Unsupported(f"its {what} must be constant")
    return [int(element) for element in array.reshape(-1)]


def read_ints(tensor: Tensor, low: int = -(2**63), high: int = 2**63 - 1) -> list[Dim]:
    """Return a small integer tensor's elements, flat, reading at run time those not known now.

    `low` and `high` are bounds that the caller vouches for.
    """
    count = tensor.size
    if not isinstance(count, int) or count > _MAX_READ_ELEMENTS:
        raise Unsupported("the rank of its result is not known at compile time")
    elements = known_elements(tensor) or [None] * count
    trace = current_trace()
    symbols = {n: trace.new_symbol(low, high) for n, e in enumerate(elements) if e is None}
    if symbols:
        Bind(tensor.cast(INT64), symbols)
    return [symbols[n] if element is None else element for n, element in enumerate(elements)]


def require_all(flags: Tensor, reason: str) -> None:
    """Fail, now or at run time, unless every element of a boolean tensor is true."""
    if flags.size != 0:
        (passed,) = read_ints(reduce_min(flags), 0, 1)
        require(passed - 1, reason)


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
