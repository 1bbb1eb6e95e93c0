"""What a lowering can learn of its inputs' values, now or at run time."""

from graphkiln.pipeline.codegen.ir.calls import Bind
from graphkiln.pipeline.codegen.ir.evaluate import MAX_SYMBOLIC_ELEMENTS, NotKnown, evaluate
from graphkiln.pipeline.codegen.ir.functions import reduce_min
from graphkiln.pipeline.codegen.ir.tensor import Tensor
from graphkiln.pipeline.codegen.ir.trace import Unsupported, current_trace, require
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import INT64, Array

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
