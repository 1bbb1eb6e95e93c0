"""Tensors that rearrange others. All but `concat` and `pad` only change how an index is read."""

from collections.abc import Iterable, Iterator, Sequence

from graphkiln.pipeline.codegen.ir.functions import replaced
from graphkiln.pipeline.codegen.ir.scalars import Number, Scalar, scalar
from graphkiln.pipeline.codegen.ir.tensor import (
    Assembly,
    Index,
    Map,
    Tensor,
    broadcast_shapes,
    normal_axis,
)
from graphkiln.pipeline.codegen.ir.trace import Invalid, require, require_equal
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Shape
from graphkiln.pipeline.graph.dtypes import INT64, DType


def full(shape: Iterable[Dim], value: Scalar | Number, dtype: DType) -> Tensor:
    return Map(shape, lambda *_: scalar(value, dtype))


def arange(size: Dim, dtype: DType = INT64) -> Tensor:
    return Map([size], lambda i: scalar(i, dtype))


def from_dims(values: Sequence[Dim], dtype: DType = INT64) -> Tensor:
    """Return sizes as a vector."""

    def element(i: Dim) -> Scalar:
        rises = [b - a for a, b in zip([0, *values], values, strict=False)]
        return scalar(dims.total(dims.holds(i - n) * rise for n, rise in enumerate(rises)), dtype)

    return Map([len(values)], element)


def flat_index(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for i, size in zip(index, shape, strict=True):
        flat = flat * size + i
    return flat


def split_index(flat: Dim, shape: Sequence[Dim]) -> Index:
    if any(size == 0 for size in shape):
        return (0,) * len(shape)
    index = []
    for size in reversed(shape[1:]):
        index.append(flat % size)
        flat //= size
    return (flat, *reversed(index)) if shape else ()


def reshape(x: Tensor, shape: Iterable[Dim]) -> Tensor:
    new = tuple(shape)
    if new == x.shape:
        return x
    if (size := dims.product(new)) != x.size:
        reason = f"the shape {list(x.shape)} cannot be reshaped to {list(new)}"
        require(dims.equals(size, x.size) - 1, reason)
    if size == 0 or x.size == 0:
        return full(new, 0, x.dtype)
    groups = list(_matching_axes(x.shape, new))

    def element(*index: Dim) -> Scalar:
        parts = (split_index(flat_index(index[b], new[b]), x.shape[a]) for a, b in groups)
        return x[[i for part in parts for i in part]]

    return Map(new, element)


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Cut two shapes into the shortest runs of equal size, so that few indices need dividing."""
    cuts = {dims.product(new[:n]): n for n in range(1, len(new))}
    a = b = 0
    for end in range(1, len(old)):
        cut = cuts.get(dims.product(old[:end]), 0)
        if cut > b and dims.product(old[end:]) == dims.product(new[cut:]):
            yield slice(a, end), slice(b, cut)
            a, b = end, cut
    yield slice(a, None), slice(b, None)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise Invalid(f"{list(order)} is not an order of {x.rank} axes")
    back = [order.index(axis) for axis in range(x.rank)]
    return Map([x.shape[axis] for axis in order], lambda *i: x[[i[n] for n in back]])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normal_axis(destination, x.rank), order.pop(normal_axis(source, x.rank)))
    return transpose(x, order)


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    rank = x.rank + len(axes)
    new = distinct_axes(axes, rank)
    kept = [axis for axis in range(rank) if axis not in new]
    shape = [1 if axis in new else x.shape[kept.index(axis)] for axis in range(rank)]
    return Map(shape, lambda *i: x[[i[axis] for axis in kept]])


def expand(x: Tensor, shape: Iterable[Dim]) -> Tensor:
    """Broadcast a tensor against a shape. The result may be larger than either."""
    both = broadcast_shapes(x.shape, tuple(shape))
    return Map(both, lambda *index: x.broadcast_at(index, both))


def broadcast_to(x: Tensor, shape: Iterable[Dim]) -> Tensor:
    """Broadcast a tensor to exactly this shape."""
    new = tuple(shape)
    reason = f"the shape {list(x.shape)} does not broadcast to {list(new)}"
    require(len(new) - x.rank, reason)
    for size, wanted in zip(reversed(x.shape), reversed(new), strict=False):
        require(dims.equals(size, 1) + dims.equals(size, wanted) - 1, reason)
    return Map(new, lambda *index: x.broadcast_at(index, new))


def narrow(x: Tensor, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Tensor:
    """Take `count` elements along an axis. The caller sees to it that they exist."""
    axis = normal_axis(axis, x.rank)
    shape = replaced(x.shape, axis, count)
    return Map(shape, lambda *i: x[replaced(i, axis, start + i[axis] * step)])


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis = normal_axis(axis, first.rank)
    for part in parts[1:]:
        require_equal(first.rank, part.rank, "the ranks of its inputs")
    filled = [part for part in parts if part.shape[axis] != 0]
    length = dims.total(part.shape[axis] for part in parts)
    shape = [
        length if other == axis else _shared_size(filled or [first], axis, other)
        for other in range(first.rank)
    ]
    if len(filled) == 1:
        return Map(shape, lambda *index: filled[0][index])
    result = Assembly(first.dtype, shape)
    start: Dim = 0
    for part in filled:
        result.place(part, replaced([0] * first.rank, axis, start))
        start += part.shape[axis]
    return result


def _shared_size(parts: Sequence[Tensor], axis: int, other: int) -> Dim:
    """Return the parts' size on another axis. A part that adds nothing need not have it."""
    sizes = [part.shape[other] for part in parts]
    counted = [dims.holds(part.shape[axis] - 1) for part in parts]
    if len(constants := {size for size in sizes if isinstance(size, int)}) == 1:
        shared: Dim = constants.pop()
    elif 1 in counted:
        shared = sizes[counted.index(1)]
    else:
        shared = sizes[0]
        for size, counts in zip(reversed(sizes), reversed(counted), strict=True):
            shared = dims.choose(counts, size, shared)
    for size, counts in zip(sizes, counted, strict=True):
        reason = f"its inputs' sizes on axis {other} differ ({shared} and {size})"
        require(dims.equals(size, shared) - counts, reason)
    return shared


def pad(
    x: Tensor, before: Sequence[Dim], after: Sequence[Dim], value: Tensor | Scalar | Number
) -> Tensor:
    """Surround a tensor with a value, or with the border of a tensor of the result's shape.

    The caller sees to it that no amount is negative.
    """
    if all(amount == 0 for amount in (*before, *after)):
        return x
    shape = [a + size + b for a, size, b in zip(before, x.shape, after, strict=True)]
    border = value if isinstance(value, Tensor) else full(shape, value, x.dtype)
    result = Assembly(x.dtype, shape)
    result.place(x, before)
    for axis, size in enumerate(x.shape):
        for start, count in (0, before[axis]), (before[axis] + size, after[axis]):
            if count != 0:
                corner = [*before[:axis], start, *[0] * (x.rank - axis - 1)]
                result.place(narrow(border, axis, start, count), corner)
        # The slabs of later axes stop short of those already filled.
        border = narrow(border, axis, before[axis], size)
    return result


def flip(x: Tensor, axis: int) -> Tensor:
    size = x.shape[normal_axis(axis, x.rank)]
    return narrow(x, axis, size - 1, size, -1)


def distinct_axes(axes: Iterable[int], rank: int) -> list[int]:
    """Count axes from the front, and require that none repeats."""
    listed = list(axes)
    normal = [normal_axis(axis, rank) for axis in listed]
    if len(set(normal)) < len(normal):
        raise Invalid(f"the axes {listed} repeat")
    return normal
