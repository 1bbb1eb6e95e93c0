"""Control flow, and the calls that leave native code.

Tensors are immutable, so values leave a branch or pass between iterations through cells. A cell
keeps its shape at run time, and has two buffers: what was fetched outlives the next `Put`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from graphkiln.pipeline.codegen.ir.calls import Copy, Opaque, Operand, Out, Result
from graphkiln.pipeline.codegen.ir.tensor import Tensor
from graphkiln.pipeline.codegen.ir.trace import Step, current_trace, require_equal
from graphkiln.pipeline.graph.dims import Dim, Symbol
from graphkiln.pipeline.graph.dtypes import DType

_counters: ContextVar[tuple[Symbol, ...]] = ContextVar("counters", default=())


@dataclass(eq=False)
class Cell:
    dtype: DType
    rank: int


class Put(Copy):
    """Makes a tensor the cell's content."""

    def __init__(self, cell: Cell, tensor: Tensor) -> None:
        super().__init__(tensor)
        self.cell = cell


class Append(Put):
    """Adds a tensor to the cell's content, as one more row of its first axis."""


class Clear(Step):
    """Leaves cells with no rows, ready for `Append`. The list may be filled in afterwards."""

    def __init__(self, cells: list[Cell]) -> None:
        super().__init__()
        self.cells = cells


class RunFramework(Opaque):
    """Calls a framework function. An operand's name is its port's number."""

    def __init__(
        self, function: int, inputs: Sequence[Tensor | None], ranks: Sequence[int | None]
    ) -> None:
        super().__init__([Operand(str(n), x) for n, x in enumerate(inputs) if x is not None])
        self.function = function
        self.input_count = len(inputs)
        self.cells = [None if rank is None else Borrowed(rank) for rank in ranks]


@dataclass(eq=False)
class Borrowed:
    """A framework function's result: a cell whose memory lasts only until the next such call."""

    rank: int


class Fetch(Opaque):
    """Reads a cell where it lies, and gives `symbols` its sizes, by axis."""

    def __init__(self, cell: Cell | Borrowed, symbols: dict[int, Symbol]) -> None:
        super().__init__([])
        self.cell = cell
        self.symbols = symbols


class Begin(Step):
    """Opens a region, which lasts until its `End`."""


class When(Begin):
    def __init__(self, condition: Dim) -> None:
        super().__init__()
        self.condition = condition


class Repeat(Begin):
    def __init__(self, counter: Symbol, limit: Dim, going: Cell | None) -> None:
        super().__init__()
        self.counter = counter
        self.limit = limit
        self.going = going


class End(Step):
    pass


@contextmanager
def when(condition: Dim) -> Iterator[None]:
    """Run the steps made inside only if `condition` is at least 0."""
    When(condition)
    yield
    End()


@contextmanager
def repeat(limit: Dim, going: Cell | None = None) -> Iterator[Symbol]:
    """Run the steps made inside `limit` times, or until the boolean in `going` is false."""
    counter = current_trace().new_symbol(0, 2**63 - 1)
    Repeat(counter, limit, going)
    token = _counters.set((*_counters.get(), counter))
    try:
        yield counter
    finally:
        _counters.reset(token)
    End()


def enclosing_counters() -> tuple[Symbol, ...]:
    """Return the counters of the loops around a lowering. They may not decide a shape."""
    return _counters.get()


def fetch(cell: Cell, shape: Sequence[Dim | None]) -> Tensor:
    """Return a cell's content. The caller vouches for `shape`; None is a size read at run time."""
    symbols = {n: current_trace().new_symbol() for n, size in enumerate(shape) if size is None}
    sizes = tuple(symbols[n] if size is None else size for n, size in enumerate(shape))
    return Result(Fetch(cell, symbols), Out("", cell.dtype, sizes))


def receive(cell: Borrowed, dtype: DType, shape: Sequence[Dim], unbound: set[Symbol]) -> Tensor:
    """Copy a framework's result in. Its sizes bind the `unbound` symbols, and must match others."""
    symbols = {}
    for axis, size in enumerate(shape):
        if isinstance(size, Symbol) and size in unbound:
            unbound.remove(size)
            symbols[axis] = size
        else:
            symbols[axis] = current_trace().new_symbol()
    result = Result(Fetch(cell, symbols), Out("", dtype, tuple(shape)))
    for axis, size in enumerate(shape):
        require_equal(symbols[axis], size, f"the actual and the inferred size of axis {axis}")
    return Copy(result)
