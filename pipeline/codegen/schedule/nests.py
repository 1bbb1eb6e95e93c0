"""A loop nest while producers are being inlined into it, and its final shape."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from graphkiln.pipeline.codegen.ir.scalars import Position, Reduce, Scalar
from graphkiln.pipeline.codegen.ir.tensor import Index, Map, Read, Reduction, Tensor, bind
from graphkiln.pipeline.codegen.schedule.tasks import Load, LoopTask, Place
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, FloorDiv, Variable
from graphkiln.pipeline.graph.terms import Term, substitute, walk

_FIRST_FREE_NUMBER = 1000  # Above the numbers of any tensor's own loop variables.
_TILE = 16  # Floats in a cache line.
_L1_FLOATS, _L1_WAYS = 8192, 8


class Nest:
    """Loops that store `value` in `owner` at `target`."""

    def __init__(
        self,
        owner: Tensor,
        loops: Sequence[Variable],
        target: Index,
        value: Scalar,
        combine: str | None = None,
        reduced: Sequence[Variable] = (),
    ) -> None:
        self.owner, self.loops, self.target, self.value = owner, tuple(loops), target, value
        self.combine, self.reduced = combine, tuple(reduced)
        self.ordered = False
        self.first = True  # Of the nests that fill the owner.
        self.nodes = [owner.node]
        self.inlined: dict[Read, Scalar] = {}
        self.dropped = False  # A copy that proved needless.
        self._enclosing: dict[Variable, tuple[Variable, ...]] = {}
        self._enclose((), (*loops[:-1], *reduced, *loops[-1:]))
        if isinstance(value, Reduce):
            self._enclose(self.loops, value.loops)
        self._numbers = itertools.count(_FIRST_FREE_NUMBER)

    @property
    def is_copy(self) -> bool:
        return isinstance(self.value, Read) and not (self.ordered or self.reduced or self.inlined)

    def _enclose(self, chain: tuple[Variable, ...], loops: Sequence[Variable]) -> None:
        for loop in loops:
            self._enclosing[loop] = chain = (*chain, loop)

    def around(self, read: Read) -> tuple[Variable, ...]:
        """Return the loops that run around a read, once it is hoisted as far as it can be."""
        chains = [chain for loop, chain in self._enclosing.items() if loop in read.variables]
        return max(chains, key=len, default=())

    def inline(self, read: Read, inner_order: Sequence[Variable]) -> Scalar:
        """Compute a read's tensor here instead of loading it, and return the expression."""
        tensor = read.tensor
        if isinstance(tensor, Map):
            body = tensor.inlined(read.index)
        else:
            assert isinstance(tensor, Reduction)
            fresh = {old: Variable(next(self._numbers), old.extent) for old in inner_order}
            self._enclose(self.around(read), list(fresh.values()))
            element = substitute(tensor.body, bind(tensor.index, read.index) | fresh)
            body = Reduce(tensor.dtype, tensor.op, element, *fresh.values())
        self.inlined[read] = body
        if tensor.node not in self.nodes:
            self.nodes.append(tensor.node)
        return body

    def finish(self, place_of: Callable[[Tensor], Place]) -> LoopTask:
        done: dict[Term, Any] = {}

        def resolve(term: Any) -> Any:
            if not isinstance(term, Term) or not term.loads:
                return term
            if term not in done:
                if not isinstance(term, Read):
                    done[term] = term.rebuild(resolve)
                elif term in self.inlined:
                    done[term] = resolve(self.inlined[term])
                else:
                    place = place_of(term.tensor)
                    address = place.address([resolve(i) for i in term.index])
                    done[term] = Load(term.dtype, place.buffer, address)
            return done[term]

        for read in reversed(self.inlined):  # Producers first, so the recursion stays shallow.
            resolve(read)
        place = place_of(self.owner)
        address = place.address([resolve(i) for i in self.target])
        task = LoopTask(self.loops, place.buffer, address, resolve(self.value), self.nodes[::-1])
        task = replace(task, combine=self.combine, ordered=self.ordered, reduced=self.reduced)
        for improve in (_split_loops, _merge_loops, _tile_loops):
            task = improve(task, self._numbers)
        return task


def _split_loops(task: LoopTask, numbers: Iterator[int]) -> LoopTask:
    """Split each loop whose counter is divided, which leaves affine addresses that vectorise."""
    while split := next(_splits(task), None):
        loop, size = split
        outer, inner = Variable(next(numbers), loop.extent // size), Variable(next(numbers), size)
        position = task.loops.index(loop)
        loops = (*task.loops[:position], outer, inner, *task.loops[position + 1 :])
        task = _with_loops(task, loops, {loop: outer * size + inner})
    return task


def _splits(task: LoopTask) -> Iterator[tuple[Variable, Dim]]:
    for term in walk([task.value, task.address], stop=lambda term: not term.variables):
        if isinstance(term, FloorDiv):
            dividend, divisor = term.args
            for loop in task.loops:
                stride = dims.coefficient(dividend, loop)
                if isinstance(stride, int) and stride > 0:
                    size = divisor // math.gcd(stride, *(n for _, n in dims.terms_of(divisor)))
                    if size not in (1, loop.extent) and loop.extent % size == 0:
                        yield loop, size


def _merge_loops(task: LoopTask, numbers: Iterator[int]) -> LoopTask:
    """Join neighbouring loops that every address walks as one, so that inner loops are long."""
    for position in reversed(range(1, len(task.loops))):
        outer, inner = task.loops[position - 1 : position + 1]
        if all(_walks_as_one(index, outer, inner) for index in _indices(task)):
            both = Variable(next(numbers), outer.extent * inner.extent)
            loops = (*task.loops[: position - 1], both, *task.loops[position + 1 :])
            task = _with_loops(task, loops, {outer: 0, inner: both})
    return task


def _tile_loops(task: LoopTask, numbers: Iterator[int]) -> LoopTask:
    """Transpose in tiles, so that each cache line is used up: 6x faster at 512 x 512."""
    if task.ordered or task.reduced or any(isinstance(t, Reduce) for t in walk([task.value])):
        return task
    for load in task.loads:
        across = next((n for n in task.loops[:-1] if dims.coefficient(load.address, n) == 1), None)
        if across is not None and _evicts_itself(load, inner := task.loops[-1]):
            sizes = [_tile_size(loop.extent) for loop in (across, inner)]
            if min(sizes) > 1:
                return _tiled(task, dict(zip((across, inner), sizes, strict=True)), numbers)
    return task


def _evicts_itself(load: Load, loop: Variable) -> bool:
    """Tell whether a loop touches more lines than the sets that its stride reaches can hold."""
    stride = dims.coefficient(load.address, loop)
    if not isinstance(stride, int) or stride < _TILE:
        return False
    lines = _L1_FLOATS // max(math.gcd(stride, _L1_FLOATS // _L1_WAYS), _TILE)
    return dims.typical(loop.extent) > max(4 * lines, _TILE)  # Up to there, L2 hides it.


def _tile_size(extent: Dim) -> int:
    return next(size for size in range(_TILE, 0, -1) if extent % size == 0)


def _tiled(task: LoopTask, sizes: dict[Variable, int], numbers: Iterator[int]) -> LoopTask:
    outer = {loop: Variable(next(numbers), loop.extent // size) for loop, size in sizes.items()}
    inner = {loop: Variable(next(numbers), size) for loop, size in sizes.items()}
    loops = (*(outer.get(loop, loop) for loop in task.loops), *inner.values())
    return _with_loops(task, loops, {n: outer[n] * size + inner[n] for n, size in sizes.items()})


def _indices(task: LoopTask) -> Iterator[Dim]:
    yield task.address
    for term in walk([task.value, task.address], stop=lambda term: not term.variables):
        if isinstance(term, Load | Position):
            yield term.address if isinstance(term, Load) else term.dim


def _walks_as_one(index: Dim, outer: Variable, inner: Variable) -> bool:
    stride = dims.coefficient(index, inner)
    return stride is not None and dims.coefficient(index, outer) == stride * inner.extent


def _with_loops(task: LoopTask, loops: tuple[Variable, ...], values: dict[Any, Any]) -> LoopTask:
    for term in walk([task.value], stop=lambda term: not term.variables):
        substitute(term, values)  # Children first, so the recursion stays shallow.
    value, address = substitute(task.value, values), substitute(task.address, values)
    return replace(task, loops=loops, address=address, value=value)
