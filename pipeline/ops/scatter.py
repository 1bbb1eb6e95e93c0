"""Operators that overwrite some elements. Of two updates to one place, the later wins."""

from collections.abc import Callable

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Invalid, Tensor
from graphkiln.pipeline.graph.dtypes import BOOL, INT64
from graphkiln.pipeline.ops.arithmetic import floor_divide
from graphkiln.pipeline.ops.indexing import element_locator, tuple_locator
from graphkiln.pipeline.ops.operands import with_shape
from graphkiln.pipeline.ops.registry import lowering, require_choice

_COMBINERS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_ON_BOOLEANS = {"add": "or", "mul": "and", "max": "or", "min": "and"}


@lowering("Scatter", "ScatterElements", widen=False)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    with_shape(updates, indices.shape, "updates")
    return _scatter(x, updates, element_locator(x, indices, axis), reduction)


@lowering("ScatterND", widen=False)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    place, rest = tuple_locator(x.shape, indices)
    n = indices.rank - 1
    with_shape(updates, (*indices.shape[:n], *rest), "updates")
    return _scatter(x, updates, lambda i: (*place(i[:n]), *i[n:]), reduction)


@lowering("TensorScatter", widen=False)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = ir.normal_axis(axis, cache.rank)
    if axis == 0:
        raise Invalid("its axis is that of the batch")
    require_choice("mode", mode, ("linear", "circular"))
    room, length = cache.shape[axis], update.shape[axis]
    with_shape(update, ir.replaced(cache.shape, axis, length), "update")
    ir.require(room - length, "its update is longer than its cache")
    first = ir.reshape(starts, cache.shape[:1]) if starts else ir.full(cache.shape[:1], 0, INT64)
    ir.require_all(first >= 0, "a write index is negative")
    if mode == "linear":
        ir.require_all(first <= room - length, "its update runs past the end of its cache")
    else:
        first = ir.apply("remainder", first, room)
    places = ir.unsqueeze(first, 1) + ir.arange(length)
    places = ir.where(places < room, places, places - room)
    return _scatter(
        cache, update, lambda i: ir.replaced(i, axis, ir.lookup(places[i[0], i[axis]], room))
    )


def _scatter(
    x: Tensor, updates: Tensor, place: Callable[[Index], Index], reduction: str = "none"
) -> Tensor:
    if reduction == "mean" and x.dtype is not BOOL:
        return _scatter_mean(x, updates, place)
    if reduction != "none" and reduction not in _COMBINERS:
        raise Invalid(f"there is no reduction {reduction!r} of {x.dtype}")
    combine = (_ON_BOOLEANS if x.dtype is BOOL else _COMBINERS).get(reduction)
    dtype = x.dtype.wide if combine else x.dtype
    start, values = x.cast(dtype), updates.cast(dtype)
    result = ir.Assembly(dtype, x.shape)
    result.place(start)
    result.write(updates.shape, lambda *i: (place(i), values[i]), combine=combine, ordered=True)
    return result.cast(x.dtype)


def _scatter_mean(x: Tensor, updates: Tensor, place: Callable[[Index], Index]) -> Tensor:
    wide = x.dtype.wide if x.dtype.is_float or x.dtype.bits == 64 else INT64
    sums = _scatter(x.cast(wide), updates.cast(wide), place, "add")
    counts = _scatter(ir.full(x.shape, 1, wide), ir.full(updates.shape, 1, wide), place, "add")
    return (sums / counts if wide.is_float else floor_divide(sums, counts)).cast(x.dtype)
