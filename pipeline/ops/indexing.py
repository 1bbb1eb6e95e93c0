"""Operators that pick elements by position."""

from collections.abc import Callable, Sequence

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Invalid, Tensor
from graphkiln.pipeline.codegen.ir.knowledge import is_computed_size
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Shape
from graphkiln.pipeline.graph.dtypes import BOOL, INT64
from graphkiln.pipeline.ops.operands import take
from graphkiln.pipeline.ops.registry import lowering

_ENDLESS = 2**62  # No axis is this long, so a slice that ends here or beyond runs to the end.


def checked_index(index: Dim, size: Dim) -> Dim:
    """Require an index to lie on an axis, and return it counted from the start."""
    reason = f"an index is outside an axis of {size}"
    ir.require(dims.minimum(index + size, size - 1 - index), reason)
    return index + size * dims.holds(-1 - index)


def checked_indices(indices: Tensor, size: Dim) -> Tensor:
    """The same for a tensor of indices."""
    indices = indices.cast(INT64)
    ir.require_all((indices >= -size) & (indices < size), f"an index is outside an axis of {size}")
    return ir.where(indices < 0, indices + size, indices)


@lowering("Gather", widen=False)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = ir.normal_axis(axis, x.rank)
    if indices.size != 1:
        return take(x, axis, checked_indices(indices, x.shape[axis]))
    place, end = checked_index(ir.read_ints(indices)[0], x.shape[axis]), axis + indices.rank
    shape = ir.replaced(x.shape, axis, *indices.shape)
    return ir.Map(shape, lambda *i: x[(*i[:axis], place, *i[end:])])  # One index makes a view.


def rows_of(table: Tensor, rows: Tensor) -> Tensor:
    """Look up rows of a matrix. Unlike Gather's, their numbers may not be negative."""
    ir.require_equal(table.rank, 2, "the rank of its table and 2")
    count = table.shape[0]
    ir.require_all((rows >= 0) & (rows < count), f"an index is outside a table of {count} rows")
    return take(table, 0, rows)


@lowering("GatherElements", widen=False)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    place = element_locator(x, indices, axis)
    return ir.Map(indices.shape, lambda *i: x[place(i)])


def element_locator(x: Tensor, indices: Tensor, axis: int) -> Callable[[Index], Index]:
    """Check indices along one axis. Return the function from their positions to those in `x`."""
    axis = ir.normal_axis(axis, x.rank)
    ir.require_equal(x.rank, indices.rank, "the ranks of its data and its indices")
    for other in range(x.rank):
        if other != axis:
            reason = f"its indices are longer than its data on axis {other}"
            ir.require(x.shape[other] - indices.shape[other], reason)
    places = checked_indices(indices, x.shape[axis])
    return lambda i: ir.replaced(i, axis, ir.lookup(places[i], x.shape[axis]))


@lowering("GatherND", widen=False)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    outer = indices.shape[:-1]
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise Invalid(f"its inputs do not have {batch_dims} batch axes and one more")
    for axis in range(batch_dims):
        ir.require_equal(x.shape[axis], outer[axis], "its inputs' batch sizes")
    place, rest = tuple_locator(x.shape[batch_dims:], indices)
    n = len(outer)
    return ir.Map((*outer, *rest), lambda *i: x[(*i[:batch_dims], *place(i[:n]), *i[n:])])


def tuple_locator(shape: Shape, indices: Tensor) -> tuple[Callable[[Index], Index], Shape]:
    """Check rows of coordinates. Return the function that reads one, and the axes left over."""
    ir.require(indices.rank - 1, "its indices are a scalar")
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        raise ir.Unsupported("the number of coordinates in its indices is not constant")
    if depth > len(shape):
        raise Invalid(f"its indices have {depth} coordinates, which is too many")
    columns = [checked_indices(ir.narrow(indices, -1, n, 1), shape[n]) for n in range(depth)]

    def place(row: Index) -> Index:
        return tuple(ir.lookup(column[(*row, 0)], shape[n]) for n, column in enumerate(columns))

    return place, shape[depth:]


@lowering("NonZero")
def non_zero(x: Tensor) -> Tensor:
    found = ir.true_positions(ir.reshape(x.cast(BOOL), [x.size]))
    result = ir.Assembly(INT64, [x.rank, found.size])
    for axis in range(x.rank):
        steps = found / dims.product(x.shape[axis + 1 :]) if axis < x.rank - 1 else found
        row = ir.apply("remainder", steps, x.shape[axis]) if axis else steps
        result.place(ir.unsqueeze(row, 0), [axis, 0])
    return result


@lowering("Compress", widen=False)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x = ir.reshape(x, [x.size]) if axis is None else x
    n = ir.normal_axis(axis or 0, x.rank)
    ir.require_equal(condition.rank, 1, "the rank of its condition and 1")
    flags = ir.narrow(condition, 0, 0, dims.minimum(condition.size, x.shape[n]))
    return take(x, n, ir.true_positions(flags))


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
    axes = ir.distinct_axes(axes, x.rank)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise Invalid("its starts, ends, axes and steps differ in number")
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        ir.require(-dims.equals(step, 0), "a step is 0")
        size, step = x.shape[axis], dims.clamp(step, -_ENDLESS // 2, _ENDLESS // 2)
        back = dims.holds(-1 - step)
        first = _position(start, size, 0, size - back)
        last = dims.choose(back * _is_marker(end), -1, _position(end, size, -back, size - back))
        sign = 1 - 2 * back
        count = dims.ceil_div((last - first) * sign, dims.maximum(step * sign, 1))
        x = ir.narrow(x, axis, first, size if count == size else dims.maximum(count, 0), step)
    return x


def _is_marker(end: Dim) -> Dim:
    """ONNX Runtime takes the largest int32 and int64 as "to the end" when stepping back too."""
    if not isinstance(end, int) and is_computed_size(end):
        return 0
    return dims.total(dims.equals(dims.maximum(end, 0), 2**bits - 1) for bits in (31, 63))


def _position(index: Dim, size: Dim, least: Dim, most: Dim) -> Dim:
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return most if index > 0 else dims.minimum(least, most)
    if index in (0, size) and (least, most) == (0, size):
        return index
    return dims.clamp(index + size * dims.holds(-1 - index), least, most)
