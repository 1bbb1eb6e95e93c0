"""The record of what one node's lowering made, and of what it needs at run time.

Any broadcast may need a run-time check, so the trace is reached through a context variable
rather than handed to every operator. It lasts for one lowering and holds nothing else.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Symbol
from graphkiln.pipeline.graph.model import Check, Node
from graphkiln.pipeline.graph.terms import walk

_MAX_ELEMENTS = 2**44


class Unsupported(Exception):
    """A lowering declines a valid node. The message is the reason, as a clause."""


class Invalid(Exception):
    """A node can never run. The message is the reason, as a clause."""


Solver = Callable[[Any], Sequence[Any]]
"""Makes the tensors that are a `Problem`'s results. Only the build has one."""


@dataclass(eq=False)
class Trace:
    node: Node
    solver: Solver | None
    steps: list["Step"] = field(default_factory=list)
    binds: list[Symbol] = field(default_factory=list)

    def new_symbol(self, low: int = 0, high: int = dims.MAX_SIZE) -> Symbol:
        """Name a number found at run time. Lowering the node again gives the same names."""
        self.binds.append(Symbol(f"{self.node.name}#{len(self.binds)}", low, high))
        return self.binds[-1]


_current: ContextVar[Trace] = ContextVar("trace")
_serials = itertools.count()


class Step:
    """Anything that a lowering makes. Each step can run after those made before it."""

    def __init__(self) -> None:
        trace = _current.get()
        trace.steps.append(self)
        self.node = trace.node
        self.serial = next(_serials)

    def postpone(self) -> None:
        """Move this step after all those made so far."""
        self.serial = next(_serials)


class Guard(Step):
    def __init__(self, check: Check) -> None:
        super().__init__()
        self.check = check


@contextmanager
def tracing(node: Node, solver: Solver | None = None) -> Iterator[Trace]:
    token = _current.set(Trace(node, solver))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def current_trace() -> Trace:
    return _current.get()


def require(condition: Dim, reason: str) -> None:
    """Fail, now or at run time, unless `condition` is at least 0."""
    if dims.proves(condition):
        return
    if isinstance(condition, int):
        raise Invalid(reason)
    Guard(Check(condition, f"{_current.get().node.label}: {reason}."))


def require_equal(a: Dim, b: Dim, what: str) -> Dim:
    """Require two sizes to be equal, and return the one that says more."""
    if a != b:
        require(dims.equals(a, b) - 1, f"{what} differ ({a} and {b})")
    return b if isinstance(b, int) else a


def require_bounded(shape: Sequence[Dim]) -> None:
    """Require that a shape made from numbers that this node read has not wrapped around."""
    unclamped = walk(shape, stop=lambda term: isinstance(term, dims.Min | dims.Holds))
    read = set(_current.get().binds)
    numbers = [term for term in unclamped if isinstance(term, Symbol) and term in read]
    reason = "its result would not fit in memory"
    for number in numbers:
        require(dims.equals(dims.clamp(number, -_MAX_ELEMENTS, _MAX_ELEMENTS), number) - 1, reason)
    room: Dim = _MAX_ELEMENTS
    for size in shape if numbers else ():
        room //= dims.maximum(size, 1)
    require(room - 1, reason)
