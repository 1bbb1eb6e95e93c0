"""Operators that pick elements by position."""

from collections.abc import Sequence

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import INT64
from graphkiln.pipeline.ops.registry import lowering

_ENDLESS = 2**62  # No axis is this long, so a slice that ends here or beyond runs to the end.


def checked_indices(indices: Tensor, size: Dim) -> Tensor:
    """Require indices to lie on an axis, and return them counted from its start."""
    indices = indices.cast(INT64)
    ir.require_all((indices >= -size) & (indices < size), f"an index is outside an axis of {size}")
    return ir.where(indices < 0, indices + size, indices)


@lowering("Gather", widen=False)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = ir.normal_axis(axis, x.rank)
    size, end = x.shape[axis], axis + indices.rank
    shape = ir.replaced(x.shape, axis, *indices.shape)
    if indices.size == 1:  # One index makes a view.
        (index,) = ir.read_ints(indices)
        ir.require(
            dims.minimum(index + size, size - 1 - index), f"an index is outside an axis of {size}"
        )
        place = index + size * dims.holds(-1 - index)
        return ir.Map(shape, lambda *i: x[(*i[:axis], place, *i[end:])])
    places = checked_indices(indices, size)
    return ir.Map(shape, lambda *i: x[(*i[:axis], ir.lookup(places[i[axis:end]], size), *i[end:])])


@lowering("GatherND", widen=False)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth, outer = indices.shape[-1], indices.shape[:-1]
    if not isinstance(depth, int):
        raise ir.Unsupported("the rank of its result is not known at compile time")
    if batch_dims + depth > x.rank:
        raise Invalid(f"its indices have {depth} coordinates, which is too many")
    for axis in range(batch_dims):
        ir.require_equal(x.shape[axis], outer[axis], "its inputs' batch sizes")
    sizes = x.shape[batch_dims : batch_dims + depth]
    places = [checked_indices(ir.narrow(indices, -1, n, 1), size) for n, size in enumerate(sizes)]

    def element(*i: Dim) -> Scalar:
        at = (*i[: len(outer)], 0)
        found = (ir.lookup(place[at], size) for place, size in zip(places, sizes, strict=True))
        return x[(*i[:batch_dims], *found, *i[len(outer) :])]

    return ir.Map((*outer, *x.shape[batch_dims + depth :]), element)


@lowering("Slice", widen=False)
def slice_by_attributes(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Tensor:
    return _slice(x, starts, ends, axes or range(len(starts)), [1] * len(starts))


@lowering("Slice", since=10, widen=False)
def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    first = ir.read_ints(starts)
    listed = ir.constant_ints(axes, "axes") if axes else range(len(first))
    strides = ir.read_ints(steps) if steps else [1] * len(first)
    return _slice(x, first, ir.read_ints(ends), listed, strides)


def _slice(
    x: Tensor, starts: Sequence[Dim], ends: Sequence[Dim], axes: Sequence[int], steps: Sequence[Dim]
) -> Tensor:
    if len({ir.normal_axis(axis, x.rank) for axis in axes}) < len(axes):
        raise Invalid(f"the axes {list(axes)} repeat")
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        ir.require(-dims.equals(step, 0), "a step is 0")
        size, step = x.shape[axis], dims.clamp(step, -_ENDLESS // 2, _ENDLESS // 2)
        back = dims.holds(-1 - step)
        first = _position(start, size, 0, size - back)
        last = _position(end, size, -back, size - back)
        sign = 1 - 2 * back
        count = dims.ceil_div((last - first) * sign, dims.maximum(step * sign, 1))
        x = ir.narrow(x, axis, first, dims.maximum(count, 0), step)
    return x


def _position(index: Dim, size: Dim, least: Dim, most: Dim) -> Dim:
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return most if index > 0 else dims.minimum(least, most)
    return dims.clamp(index + size * dims.holds(-1 - index), least, most)
