"""The order of each tensor's axes in memory.

A generated loop stores its result in the order in which its largest input lies. Convolution
kernels return channels last, so that layout spreads through the graph with no pass of its own.
"""

from collections.abc import Iterable, Sequence

from graphkiln.pipeline.codegen.ir.calls import Copy, Input, Strides
from graphkiln.pipeline.codegen.ir.scalars import Scalar
from graphkiln.pipeline.codegen.ir.tensor import (
    Assembly,
    Constant,
    Index,
    Map,
    Read,
    Reduction,
    Tensor,
    reads_in,
    variables_of,
)
from graphkiln.pipeline.codegen.schedule.tasks import Place
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Expr, Shape, Variable
from graphkiln.pipeline.graph.terms import substitute

Order = tuple[int, ...]
"""Axes, from the outermost to the contiguous one."""

_SHORT_ROW = 32


class Layouts:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._orders: dict[Tensor, Order] = {}
        for tensor in tensors:
            if tensor.rank > 1 and not (isinstance(tensor, Map) and tensor.is_view):
                self._choose(tensor)

    def order(self, tensor: Tensor) -> Order:
        return self._orders.get(tensor) or tuple(range(tensor.rank))

    def dense_strides(self, tensor: Tensor) -> Shape:
        strides: list[Dim] = [0] * tensor.rank
        stride: Dim = 1
        for axis in reversed(self.order(tensor)):
            strides[axis] = stride
            stride *= tensor.shape[axis]
        return tuple(strides)

    def loop_order(self, loops: Sequence[Variable], body: Scalar) -> list[Variable]:
        """Sort loops so that they walk the body's largest input as it lies in memory."""
        reads = reads_in([body])
        if not reads or len(loops) < 2:
            return list(loops)
        read = max(reads, key=_importance)
        followed = self.order_of(loops, read.tensor, read.index)
        moved = iter(followed)
        return [next(moved) if loop in followed else loop for loop in loops]

    def order_of(self, loops: Sequence[Variable], tensor: Tensor, index: Index) -> list[Variable]:
        """Return those loops that `index` uses, from the longest stride to the shortest."""
        ranks: dict[Variable, tuple[int, int]] = {}
        for depth, axis in enumerate(self.order(tensor)):
            if isinstance(i := index[axis], Expr):
                for loop in loops:
                    if loop in i.variables:
                        ranks[loop] = depth, -_usual_stride(i, loop)
        return sorted((loop for loop in loops if loop in ranks), key=ranks.__getitem__)

    def _choose(self, tensor: Tensor) -> None:
        if isinstance(tensor, Map) and _is_led_by_short_rows(tensor.body):
            return
        if isinstance(tensor, Map | Reduction) and not isinstance(tensor, Copy):
            self._follow(tensor, tensor.index, tensor.index, tensor.body)
        elif isinstance(tensor, Assembly) and (
            reading := [w for w in tensor.writes if w.value.loads]
        ):
            write = max(reading, key=lambda w: max(map(_importance, reads_in([w.value]))))
            self._follow(tensor, write.index, write.target, write.value)

    def _follow(self, tensor: Tensor, index: Index, target: Index, body: Scalar) -> None:
        loops = self.loop_order(variables_of(index), body)
        if loops == list(variables_of(index)):
            return
        depths = {
            axis: max(n for n, loop in enumerate(loops) if loop in i.variables)
            for axis, i in enumerate(target)
            if isinstance(i, Expr) and i.variables
        }
        moved = iter(sorted(depths, key=depths.__getitem__))
        self._orders[tensor] = tuple(next(moved) if a in depths else a for a in range(tensor.rank))


def _usual_stride(index: Expr, loop: Variable) -> int:
    """Return how far an index moves with a loop, leaving out the jumps of a remainder."""
    stride = dims.coefficient(index, loop)
    if stride is None:
        stride = dict(index.terms).get((loop,), 1)
    return abs(dims.typical(stride))


def _is_led_by_short_rows(body: Scalar) -> bool:
    """A table such as a bias for each distance and head would put the heads innermost."""
    read = max(reads_in([body]), key=_importance, default=None)
    if read is None or not isinstance(read.tensor, Constant) or read.tensor.rank != 2:
        return False
    row, length = read.index[0], dims.typical(read.tensor.shape[1])
    return isinstance(row, Expr) and row.loads and length <= _SHORT_ROW


def _importance(read: Read) -> tuple[int, bool, int]:
    tensor = read.tensor
    return len(read.variables), not isinstance(tensor, Constant | Input), dims.typical(tensor.size)


def affine_strides(address: Dim, index: Index) -> Shape | None:
    """Return how far an address moves with each axis of an index, if that is constant."""
    if isinstance(address, Expr) and address.loads:
        return None
    found = [dims.coefficient(address, i) if isinstance(i, Variable) else 0 for i in index]
    return None if None in found else tuple(each for each in found if each is not None)


def strided(view: Map, base: Place, pattern: Strides) -> Place | None:
    """Describe a view by strides, if it is affine in `base` and a kernel's `pattern` allows it."""
    assert isinstance(view.body, Read)
    address = base.address(view.body.index)
    found = affine_strides(address, view.index)
    strides = None if found is None else conform(view.shape, found, pattern)
    if strides is None:
        return None
    offset = substitute(address, dict.fromkeys(variables_of(view.index), 0))
    return Place(base.buffer, offset, strides)


def conform(shape: Shape, found: Sequence[Dim], pattern: Strides) -> Shape | None:
    """Return strides that fit `pattern`, choosing those of the axes of size 1 to suit."""
    strides: list[Dim] = []
    dense: Dim = 1
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            # A named stride on such an axis is free to be what the dense axes outside it need.
            outer = next((a for a in reversed(range(axis)) if shape[a] != 1), None)
            tied = outer is not None and pattern[axis] and not any(pattern[outer:axis])
            stride = found[outer] if tied and outer is not None else dense
        elif found[axis] == dense or (pattern[axis] and dims.proves(found[axis])):
            stride = found[axis]
        else:
            return None
        strides.append(stride)
        dense = stride * shape[axis]
    return tuple(reversed(strides))
