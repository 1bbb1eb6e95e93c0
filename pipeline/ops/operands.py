"""What many lowerings do to their inputs."""

from collections.abc import Sequence

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim


def with_shape(x: Tensor, shape: Sequence[Dim], name: str) -> Tensor:
    """Require a tensor to have a shape, and return it with its sizes spelled that way."""
    reason = f"its {name} must have the shape {list(shape)}, not {list(x.shape)}"
    ir.require(dims.equals(x.rank, len(shape)) - 1, reason)
    for size, wanted in zip(x.shape, shape, strict=True):
        ir.require(dims.equals(size, wanted) - 1, reason)
    return x if x.shape == tuple(shape) else ir.Map(shape, lambda *index: x[index])


def slice_at(x: Tensor, axis: int, place: Dim) -> Tensor:
    """Drop an axis by taking one place on it. The caller sees to it that the place exists."""
    return ir.Map(ir.replaced(x.shape, axis), lambda *i: x[(*i[:axis], place, *i[axis:])])


def take(x: Tensor, axis: int, places: Tensor, batch_axes: int = 0) -> Tensor:
    """Replace an axis by those of `places`, which are clamped to it. Both share the batch axes."""
    end = axis + places.rank - batch_axes

    def element(*i: Dim) -> Scalar:
        place = ir.lookup(places[(*i[:batch_axes], *i[axis:end])], x.shape[axis])
        return x[(*i[:axis], place, *i[end:])]

    return ir.Map(ir.replaced(x.shape, axis, *places.shape[batch_axes:]), element)


def as_weight(x: Tensor, *sources: Tensor | None) -> Tensor:
    """Return a tensor as one that kernels can pack, if all that it is computed from are weights."""
    shape = dims.static(x.shape)
    if shape is None or not all(ir.is_weight(source) for source in sources if source):
        return x
    return ir.packed(x.dtype, shape, np.asarray, x)
