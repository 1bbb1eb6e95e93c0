"""Computes tensors at compile time with NumPy: constant folding, and shape arithmetic.

An array of Python objects holds symbolic integers, with None for an element that is not known.
"""

import math
from collections.abc import Container
from functools import reduce
from typing import Any

import numpy as np

from graphkiln.pipeline.codegen.ir.primitives import PRIMITIVES
from graphkiln.pipeline.codegen.ir.problems import Solution
from graphkiln.pipeline.codegen.ir.scalars import (
    Apply,
    Bitcast,
    Cast,
    Literal,
    Lookup,
    Position,
    identity,
)
from graphkiln.pipeline.codegen.ir.tensor import (
    Assembly,
    Constant,
    Given,
    Index,
    Map,
    Read,
    Reduction,
    Tensor,
    Write,
    reads_in,
    variables_of,
)
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Variable
from graphkiln.pipeline.graph.dtypes import Array, DType
from graphkiln.pipeline.graph.terms import Term, substitute

MAX_SYMBOLIC_ELEMENTS = 64
_MAX_REDUCED_ELEMENTS = 1 << 24
_MAX_ORDERED_STEPS = 1 << 12


class NotKnown(Exception):
    """The tensor depends on the inputs, or is too much work to compute here."""


def in_order(tensor: Tensor, skip: Container[Tensor] = ()) -> list[Tensor]:
    """Return a tensor and those that it is computed from, each after all that it reads."""
    needed, stack = {tensor}, [tensor]
    while stack:
        top = stack.pop()
        loops = top.loops if isinstance(top, Solution) else None
        for other in [loops] if loops else [read.tensor for read in reads_in(top.expressions())]:
            if other not in needed and other not in skip:
                needed.add(other)
                stack.append(other)
    return sorted(needed, key=lambda each: each.serial)


def evaluate(tensor: Tensor) -> Array:
    arrays: dict[Tensor, Array] = {}
    with np.errstate(all="ignore"):
        for each in in_order(tensor):
            arrays[each] = _compute(each, arrays)
    return arrays[tensor]


def _compute(tensor: Tensor, arrays: dict[Tensor, Array]) -> Array:
    shape = dims.static(tensor.shape)
    if shape is None:
        raise NotKnown
    if isinstance(tensor, Constant):
        return tensor.load()
    if 0 in shape:
        return np.zeros(shape, tensor.dtype.numpy)
    if isinstance(tensor, Given) and not tensor.connected:
        return _given(tensor, shape)
    if isinstance(tensor, Map):
        return _Grid(tensor.index, arrays).full(tensor.body)
    if isinstance(tensor, Reduction):
        return _reduce(tensor, shape, arrays)
    if isinstance(tensor, Assembly):
        arrays[tensor] = np.zeros(shape, tensor.dtype.numpy)
        for write in tensor.writes:
            _write(tensor, write, arrays)
        return arrays[tensor]
    if isinstance(tensor, Solution) and tensor.loops:
        return arrays[tensor.loops]
    raise NotKnown


def _given(tensor: Given, shape: tuple[int, ...]) -> Array:
    if tensor.dtype.is_float or math.prod(shape) > MAX_SYMBOLIC_ELEMENTS:
        raise NotKnown
    return np.array(tensor.elements or [None] * math.prod(shape), object).reshape(shape)


def _reduce(tensor: Reduction, shape: tuple[int, ...], arrays: dict[Tensor, Array]) -> Array:
    grid = _Grid((*tensor.index, *tensor.inner), arrays)
    start = identity(tensor.op, tensor.dtype).array
    if math.prod(grid.shape) > _MAX_REDUCED_ELEMENTS:
        raise NotKnown
    if 0 in grid.shape:
        return np.broadcast_to(start, shape)
    values = grid.full(tensor.body).reshape(*shape, -1)
    if values.dtype == object:
        columns = (values[..., n] for n in range(values.shape[-1]))
        return reduce(lambda a, b: _apply(tensor.op, tensor.dtype, [a, b]), columns)
    wide = values.astype(np.float64) if tensor.dtype.is_float else values
    combine: Any = PRIMITIVES[tensor.op].numpy
    return np.asarray(combine.reduce(wide, axis=-1)).astype(tensor.dtype.numpy)


def _write(tensor: Assembly, write: Write, arrays: dict[Tensor, Array]) -> None:
    whole = _Grid(write.index, arrays)
    if 0 in whole.shape:
        return
    grids = [whole]
    if write.ordered:
        if math.prod(whole.shape) > _MAX_ORDERED_STEPS:
            raise NotKnown
        grids = [_Grid(write.index, arrays, point) for point in np.ndindex(whole.shape)]
    for grid in grids:
        value = grid.full(write.value)
        target = tuple(np.broadcast_to(grid.integers(i), grid.shape) for i in write.target)
        if write.combine:
            value = _apply(write.combine, tensor.dtype, [np.asarray(arrays[tensor][target]), value])
        if value.dtype == object:
            arrays[tensor] = _symbolic(arrays[tensor])
        if arrays[tensor].dtype == object:
            value = _symbolic(value)
        arrays[tensor][target] = value.item() if value.size == 1 else value


class _Grid:
    """Evaluates terms over all values of an index at once, or at one `point` of it."""

    def __init__(
        self, index: Index, arrays: dict[Tensor, Array], point: tuple[int, ...] | None = None
    ) -> None:
        shape = dims.static(i.extent if isinstance(i, Variable) else 1 for i in index)
        if shape is None:
            raise NotKnown
        self.shape = shape if point is None else ()
        self._index = index
        self._arrays = arrays
        axes = np.indices(shape, np.int64, sparse=True) if point is None else map(np.asarray, point)
        self._values: dict[Any, Any] = {
            i: axis for i, axis in zip(index, axes, strict=True) if isinstance(i, Variable)
        }

    def full(self, term: Any) -> Array:
        return np.broadcast_to(self._value(term), self.shape)

    def integers(self, term: Dim | Term) -> Array:
        result = self._value(term)
        if result.dtype == object and dims.static(result.flat) is None:
            raise NotKnown
        return result.astype(np.int64, copy=False)

    def _value(self, term: Any) -> Array:
        if not isinstance(term, Term):
            return np.asarray(term, np.int64)
        if term not in self._values:
            self._values[term] = np.asarray(self._find(term))
        return self._values[term]  # type: ignore[no-any-return]

    def _find(self, term: Term) -> Any:
        match term:
            case Literal():
                return term.array
            case Position():
                return self._position(term.dim)
            case Read():
                return self._read(term)
            case Apply():
                return _apply(term.op, term.dtype, [self._value(a) for a in term.operands])
            case Cast():
                return _cast(self._value(term.operand), term.dtype)
            case Bitcast() if self._value(term.operand).dtype != object:
                return self._value(term.operand).view(term.dtype.numpy)
            case Lookup():
                return np.clip(self.integers(term.value), 0, self.integers(term.size - 1))
            case dims.Sum():
                return sum(n * math.prod(map(self.integers, atoms)) for atoms, n in term.terms)
            case dims.FloorDiv() | dims.Min() | dims.Max() | dims.Holds():
                return _INDEX_FUNCTIONS[type(term)](*map(self.integers, term.args))
        raise NotKnown

    def _position(self, dim: Dim) -> Array:
        if not any(True for _ in dims.symbols_in([dim])):
            return self.integers(dim)
        if math.prod(self.shape) > MAX_SYMBOLIC_ELEMENTS or reads_in([dim]):
            raise NotKnown
        counters = variables_of(self._index)
        result = np.empty(self.shape, object)
        for place in np.ndindex(self.shape):
            result[place] = substitute(dim, {i: int(self.full(i)[place]) for i in counters})
        return result

    def _read(self, read: Read) -> Any:
        array = self._arrays[read.tensor]
        if self.shape and array.dtype != object and (view := self._view(array, read)) is not None:
            return view
        picked = array[tuple(self.integers(i) for i in read.index)]
        return np.asarray(picked, array.dtype)

    def _view(self, array: Array, read: Read) -> Array | None:
        """Read by strides where the index is affine: weights are too large to index."""
        offset = dims.total(i * step for i, step in zip(read.index, array.strides, strict=True))
        steps = [dims.coefficient(offset, i) if isinstance(i, Variable) else 0 for i in self._index]
        strides = dims.static(steps)
        if strides is None or reads_in(read.index):
            return None
        origin = dict.fromkeys(variables_of(self._index), 0)
        corner = dims.static(substitute(i, origin) for i in read.index)
        if corner is None:
            return None
        element: Any = (*(slice(i, i + 1) for i in corner), ...)
        first = array[element]
        shape = [size if step else 1 for size, step in zip(self.shape, strides, strict=True)]
        bits = first.view(f"u{array.itemsize}")  # as_strided does not know ml_dtypes' types.
        return np.lib.stride_tricks.as_strided(bits, shape, strides, False, False).view(array.dtype)


_INDEX_FUNCTIONS: dict[type, Any] = {
    dims.FloorDiv: np.floor_divide,
    dims.Min: np.minimum,
    dims.Max: np.maximum,
    dims.Holds: lambda condition: (condition >= 0).astype(np.int64),
}


def _symbolic(array: Array) -> Array:
    if array.dtype == object:
        return array
    if array.dtype.kind not in "biu" or array.size > MAX_SYMBOLIC_ELEMENTS:
        raise NotKnown
    return (array.astype(np.int8) if array.dtype == bool else array).astype(object)


def _apply(op: str, dtype: DType, operands: list[Array]) -> Array:
    primitive = PRIMITIVES[op]
    if all(operand.dtype != object for operand in operands):
        return np.asarray(primitive.numpy(*operands)).astype(dtype.numpy, copy=False)

    def element(*args: Any) -> Dim | None:
        if op == "where" and isinstance(args[0], int):
            return args[1] if args[0] else args[2]  # type: ignore[no-any-return]
        if primitive.symbolic is None or any(arg is None for arg in args):
            return None
        return _fitting(primitive.symbolic(*args), dtype)

    return np.asarray(np.frompyfunc(element, len(operands), 1)(*map(_symbolic, operands)), object)


def _cast(array: Array, dtype: DType) -> Array:
    if array.dtype != object:
        return array.astype(dtype.numpy)
    if (numbers := dims.static(array.flat)) is not None:
        return np.array(numbers).reshape(array.shape).astype(dtype.numpy)
    if dtype.is_float:
        raise NotKnown

    def element(value: Dim | None) -> Dim | None:
        if value is not None and dtype.kind == "bool":
            return 1 - dims.equals(value, 0)
        return _fitting(value, dtype)

    return np.asarray(np.frompyfunc(element, 1, 1)(array), object)


def _fitting(value: Dim | None, dtype: DType) -> Dim | None:
    """Forget a value that might wrap around. Arithmetic on sizes is taken to fit in 32 bits."""
    if value is None or dtype.kind == "bool":
        return value
    least, most = dtype.limits
    if least <= dims.low(value) and dims.high(value) <= most:
        return value
    modest = all(abs(n) < 1 << (dtype.bits // 2) for _, n in dims.terms_of(value))
    return value if dtype.kind == "int" and dtype.bits >= 32 and modest else None
