"""Tensors as recipes. Which of them reach memory, and how they lie there, is decided later."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from graphkiln.pipeline.codegen.ir.scalars import Arithmetic, Literal, Position, Scalar, literal
from graphkiln.pipeline.codegen.ir.trace import Invalid, Step, require
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Broadcast, Dim, Shape, Variable
from graphkiln.pipeline.graph.dtypes import Array, DType
from graphkiln.pipeline.graph.model import Value
from graphkiln.pipeline.graph.terms import substitute, walk
from graphkiln.pipeline.graph.weights import Weight

Index = tuple[Dim, ...]

_VIEW_WEIGHT = 200  # Chains of reshapes and transposes make indices grow exponentially.


def counters(shape: Iterable[Dim], first: int = 0) -> Index:
    """Return an index that runs over a shape."""
    return _counters(tuple(shape), first)


@lru_cache(maxsize=1 << 10)
def _counters(shape: Shape, first: int) -> Index:
    return tuple([0 if size == 1 else Variable(n, size) for n, size in enumerate(shape, first)])


def variables_of(index: Index) -> tuple[Variable, ...]:
    return tuple([counter for counter in index if isinstance(counter, Variable)])


def bind(counters: Index, index: Index) -> dict[Any, Any]:
    """Return the substitution that moves a body from its own counters to `index`."""
    return {c: i for c, i in zip(counters, index, strict=True) if isinstance(c, Variable)}


class Tensor(Step, Arithmetic):
    """`tensor[i, j]` is a scalar. Operators broadcast as NumPy's do."""

    def __init__(self, dtype: DType, shape: Iterable[Dim]) -> None:
        super().__init__()
        self.dtype = dtype
        self.shape: Shape = tuple(shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def __getitem__(self, index: Dim | Sequence[Dim]) -> Scalar:
        given = index if isinstance(index, Sequence) else [index]
        return self.at(tuple([0 if n == 1 else i for i, n in zip(given, self.shape, strict=True)]))

    def at(self, index: Index) -> Scalar:
        return Read(self.dtype, self, *index)

    def expressions(self) -> list[Any]:
        """Return the terms that define the elements."""
        return []

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        """Replace each of `expressions` by an equivalent."""

    def broadcast_at(self, index: Index, shape: Shape) -> Scalar:
        """Return the element that lands at `index` when this tensor is broadcast to `shape`."""
        skip = len(shape) - self.rank
        aligned = zip(index[skip:], self.shape, shape[skip:], strict=True)
        return self[[i if n in (1, full) else i * dims.holds(n - 2) for i, n, full in aligned]]

    @classmethod
    def apply(cls, op: str, *operands: Any) -> Any:
        return pointwise(lambda *elements: Scalar.apply(op, *elements), *operands)

    def cast(self, dtype: DType) -> "Tensor":
        return self if dtype is self.dtype else pointwise(lambda x: x.cast(dtype), self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, {list(self.shape)})"


class Read(Scalar):
    """`Read(dtype, tensor, *index)`. The index is within the tensor's shape by construction."""

    tensor: Tensor
    index: Index

    def derive(self) -> None:
        self.dtype, self.tensor, self.index = *self.args[:2], self.args[2:]
        self.loads = True


def reads_in(terms: Iterable[object]) -> list[Read]:
    return [t for t in walk(terms, stop=lambda term: not term.loads) if isinstance(t, Read)]


class Constant(Tensor):
    """Elements known at compile time. `load` may be slow, and its result is not kept."""

    def load(self) -> Array:
        raise NotImplementedError


class Stored(Constant):
    """A weight of the graph, or a table that a lowering made."""

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight.dtype, weight.shape)
        self.weight = weight

    def load(self) -> Array:
        return self.weight.array()

    def at(self, index: Index) -> Scalar:
        if self.size == 1:
            return literal(self.load().reshape(()), self.dtype)
        return super().at(index)


class Map(Tensor):
    """Each element is an expression of its index."""

    def __init__(self, shape: Iterable[Dim], element: Callable[..., Scalar]) -> None:
        sizes = tuple(shape)
        self.index = counters(sizes)
        self.body = element(*self.index)
        super().__init__(self.body.dtype, sizes)

    @property
    def is_view(self) -> bool:
        """Whether reading through it costs no more than reading a stored copy would."""
        plain = isinstance(self.body, Read | Literal | Position) and not self.is_table_look_up
        return plain and self.body.weight < _VIEW_WEIGHT

    @property
    def is_table_look_up(self) -> bool:
        """Whether each element of an image is an indexed load of its own, as no vector can be."""
        body = self.body
        if self.rank < 2 or not isinstance(body, Read) or body.tensor.rank != 1:
            return False
        (place,) = body.index
        looked_up = isinstance(place, dims.Expr) and place.loads
        return looked_up and body.variables == set(variables_of(self.index))

    def at(self, index: Index) -> Scalar:
        return self.inlined(index) if self.is_view else super().at(index)

    def inlined(self, index: Index) -> Scalar:
        return self.body if index == self.index else substitute(self.body, bind(self.index, index))

    def expressions(self) -> list[Any]:
        return [self.body]

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        self.body = change(self.body)


class Reduction(Tensor):
    """Each element combines an expression over the `extents`, in no set order."""

    def __init__(
        self,
        op: str,
        shape: Iterable[Dim],
        extents: Iterable[Dim],
        element: Callable[[Index, Index], Scalar],
    ) -> None:
        sizes = tuple(shape)
        self.op = op
        self.index = counters(sizes)
        self.inner = counters(extents, len(sizes))
        self.body = element(self.index, self.inner)
        super().__init__(self.body.dtype, sizes)

    def expressions(self) -> list[Any]:
        return [self.body]

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        self.body = change(self.body)


@dataclass(eq=False)
class Write:
    """A loop that stores `value` at `target`, or combines it with what is there."""

    index: Index
    target: Index
    value: Scalar
    combine: str | None = None
    ordered: bool = False  # The iterations must run one after another, in row-major order.


class Assembly(Tensor):
    """A tensor filled by writes that run in turn: concatenation, padding, scatter and scan.

    Together they must cover it. Only an ordered write may read the tensor itself.
    """

    def __init__(self, dtype: DType, shape: Iterable[Dim]) -> None:
        super().__init__(dtype, shape)
        self.writes: list[Write] = []

    def write(
        self,
        extents: Iterable[Dim],
        store: Callable[..., tuple[Sequence[Dim], Scalar]],
        *,
        combine: str | None = None,
        ordered: bool = False,
    ) -> None:
        """Add a loop over `extents`; `store` gives each iteration's place and value.

        Unless it is ordered or combines, no two iterations may have one place.
        """
        index = counters(extents)
        target, value = store(*index)
        if value.dtype is not self.dtype:
            raise TypeError(f"Cannot store {value.dtype} in {self}")
        self.writes.append(Write(index, tuple(target), value, combine, ordered or bool(combine)))
        self.postpone()

    def place(self, part: Tensor, start: Sequence[Dim] | None = None) -> None:
        """Copy a tensor in, with its first element at `start`."""
        corner = start or [0] * self.rank
        self.write(
            part.shape, lambda *i: ([a + b for a, b in zip(i, corner, strict=True)], part[i])
        )

    def expressions(self) -> list[Any]:
        return [term for write in self.writes for term in (write.value, *write.target)]

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        for write in self.writes:
            write.value, write.target = change(write.value), tuple(map(change, write.target))


class Given(Map):
    """A node's input, as its lowering sees it: a type, a shape and perhaps known `elements`.

    A lowering must decide alike during shape inference and during the build, so it cannot see
    what computes its inputs. This becomes a view of `source` when the scheduler rewrites it.
    """

    def __init__(self, value: Value, source: Tensor | None) -> None:
        assert value.dtype is not None
        Tensor.__init__(self, value.dtype, value.shape)
        self.index = counters(value.shape)
        self.elements = value.elements
        self.is_weight = value.is_weight
        self.source = source
        self.connected = False

    @property
    def is_view(self) -> bool:
        return self.connected

    def expressions(self) -> list[Any]:
        return [self.body] if self.connected else []

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        assert self.source is not None
        self.body, self.connected = self.source[self.index], True


def broadcast_shapes(*shapes: Shape) -> Shape:
    if all(shape in ((), shapes[0]) for shape in shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True):
        full = Broadcast.simplified(*sizes)
        for size in sizes:
            if size not in (1, full):
                listed = " and ".join(str(list(shape)) for shape in shapes)
                fits = dims.equals(size, 1) + dims.equals(size, full)
                require(fits - 1, f"the shapes {listed} do not broadcast")
        result.append(full)
    return tuple(result)


def pointwise(function: Callable[..., Scalar], *operands: Any) -> Tensor:
    """Apply a function of scalars across tensors, broadcast. Other operands pass as they are."""
    shape = broadcast_shapes(*[x.shape for x in operands if isinstance(x, Tensor)])

    def element(*index: Dim) -> Scalar:
        parts = [x.broadcast_at(index, shape) if isinstance(x, Tensor) else x for x in operands]
        return function(*parts)

    return Map(shape, element)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Invalid(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def constant(values: Any, dtype: DType) -> Tensor:
    return Stored(Weight.of(np.asarray(values).astype(dtype.numpy)))
