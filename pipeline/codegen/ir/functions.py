"""Pointwise functions, which take scalars and tensors alike, and reductions."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from graphkiln.pipeline.codegen.ir.scalars import Bitcast, Lookup, Number, Scalar, identity, scalar
from graphkiln.pipeline.codegen.ir.tensor import (
    Assembly,
    Index,
    Map,
    Reduction,
    Tensor,
    normal_axis,
    pointwise,
)
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT64, INT64, DType

T = TypeVar("T", Scalar, Tensor)
Axes = int | Iterable[int] | None

_MAX_UNROLLED = 9  # A 3x3 window. Unrolled, a reduction vectorises like any pointwise loop.


def apply(op: str, x: T, *others: T | Number) -> T:
    """Apply any of the `PRIMITIVES`."""
    result: T = x.apply(op, x, *others)
    return result


def _unary(op: str) -> Callable[[T], T]:
    return lambda x: apply(op, x)


exp = _unary("exp")
log = _unary("log")
tanh = _unary("tanh")
erf = _unary("erf")
sqrt = _unary("sqrt")
floor = _unary("floor")
ceil = _unary("ceil")
round_even = _unary("round_even")


def sigmoid(x: T) -> T:
    return 1 / (1 + exp(-x))


def maximum(a: T, b: T | Number) -> T:
    return apply("maximum", a, b)


def minimum(a: T, b: T | Number) -> T:
    return apply("minimum", a, b)


def clip(x: T, least: T | Number, most: T | Number) -> T:
    return minimum(maximum(x, least), most)


def equal(a: T, b: T | Number) -> T:
    return apply("equal", a, b)


def is_nan(x: T) -> T:
    return ~equal(x, x)


def where(condition: T, a: T | Number, b: T | Number) -> T:
    """Choose between two values. Both are computed, so both must be safe to read."""
    return apply("where", condition, a, b)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    return pointwise(lambda element: Bitcast(dtype, element), x)


def within(index: Dim, size: Dim) -> Scalar:
    """Return whether an index lies in `range(size)`, as a boolean scalar."""
    return scalar(dims.holds(index) * dims.holds(size - 1 - index), INT64) > 0


def lookup(value: Scalar, size: Dim) -> Dim:
    """Use a value as an index, clamped to an axis of this size. The axis must not be empty."""
    return Lookup.simplified(value.cast(INT64), size)


def reduction(
    op: str, shape: Iterable[Dim], extents: Sequence[Dim], element: Callable[[Index, Index], Scalar]
) -> Tensor:
    """Combine `element(index, inner)` over `extents` with add, multiply, maximum or minimum."""
    sizes = dims.static(extents)
    if sizes is None or math.prod(sizes) > _MAX_UNROLLED:
        return Reduction(op, shape, extents, element)

    def unrolled(*index: Dim) -> Scalar:
        if 0 in sizes:
            return identity(op, element(index, (0,) * len(sizes)).dtype)
        first, *rest = (element(index, inner) for inner in itertools.product(*map(range, sizes)))
        for part in rest:
            first = apply(op, first, part)
        return first

    return Map(shape, unrolled)


def reduce(op: str, x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    listed = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    reduced = sorted({normal_axis(axis, x.rank) for axis in listed})
    kept = [axis for axis in range(x.rank) if keepdims or axis not in reduced]

    def element(index: Index, inner: Index) -> Scalar:
        place = dict(zip(kept, index, strict=True)) | dict(zip(reduced, inner, strict=True))
        return x[[place[axis] for axis in range(x.rank)]]

    shape = [1 if axis in reduced else x.shape[axis] for axis in kept]
    return reduction(op, shape, [x.shape[axis] for axis in reduced], element)


reduce_sum = partial(reduce, "add")
reduce_max = partial(reduce, "maximum")
reduce_min = partial(reduce, "minimum")


def reduce_mean(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """Floats are summed in float64, so that the mean of equal float32 values is that value.

    Any error would be all that is left of such values once a normalisation has centred them.
    """
    listed = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else list(axes)
    sums = reduce_sum(x.cast(FLOAT64) if x.dtype.is_float else x, listed, keepdims)
    count = dims.product(x.shape[axis] for axis in sorted({a % x.rank for a in listed}))
    return (sums / count).cast(x.dtype)


def scan(op: str | Callable[[Scalar, Scalar], Scalar], x: Tensor, axis: int) -> Tensor:
    """Return the running results along an axis of a primitive, or of a function of two scalars."""
    combine = partial(apply, op) if isinstance(op, str) else op
    axis = normal_axis(axis, x.rank)
    result = Assembly(x.dtype, x.shape)
    result.place(x)

    def advance(*index: Dim) -> tuple[Index, Scalar]:
        after = replaced(index, axis, index[axis] + 1)
        return after, combine(result[index], result[after])

    result.write(replaced(x.shape, axis, dims.maximum(x.shape[axis] - 1, 0)), advance, ordered=True)
    return result


def replaced(items: Sequence[Dim], axis: int, *new: Dim) -> Index:
    """Return an index or a shape with one axis replaced by any number of others."""
    return (*items[:axis], *new, *items[axis + 1 :])
