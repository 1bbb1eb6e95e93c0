"""Operators that make a tensor from a few numbers."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, FLOAT64, INT64
from graphkiln.pipeline.ops.casts import dtype_of
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.shapes import read_shape


@lowering("ConstantOfShape", widen=False)
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    element = ir.reshape(value, [])[()] if value else ir.scalar(0, FLOAT32)
    return ir.full(read_shape(shape), element, element.dtype)


@lowering("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = (ir.reshape(x, []) for x in (start, limit, delta))
    ir.require_all(~ir.equal(delta, 0), "its step is zero")
    if start.dtype.is_float:
        steps = ir.ceil((limit - start).cast(FLOAT64) / delta.cast(FLOAT64))
        count = ir.read_size(ir.maximum(steps, 0))
    else:
        (first,), (last,), (step,) = map(ir.read_ints, (start, limit, delta))
        sign = 2 * dims.holds(step) - 1
        count = dims.maximum(dims.ceil_div((last - first) * sign, dims.maximum(step * sign, 1)), 0)
    return start + ir.arange(count, start.dtype) * delta


@lowering("EyeLike", widen=False)
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    ir.require_equal(x.rank, 2, "its input's rank and 2")
    kind = dtype_of(dtype) if dtype else x.dtype
    return ir.Map(x.shape, lambda i, j: ir.equal(ir.scalar(j - i, INT64), k).cast(kind))


@lowering("OneHot", widen=False)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = ir.normal_axis(axis, indices.rank + 1)
    size = ir.as_size(ir.read_ints(ir.reshape(depth, []).cast(INT64))[0], "its depth")
    pair, whole = ir.reshape(values, [2]), indices.cast(INT64)
    places = ir.where(whole < 0, whole + size, whole)

    def element(*i: Dim) -> Scalar:
        return ir.where(ir.equal(places[ir.replaced(i, axis)], i[axis]), pair[1], pair[0])

    return ir.Map([*indices.shape[:axis], size, *indices.shape[axis:]], element)


@lowering("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    batch, _, *space = read_shape(size)
    count = len(space)
    matrices = ir.reshape(theta, [batch, count, count + 1])

    def coordinates(length: Dim) -> Tensor:
        doubled = ir.arange(length, theta.dtype) * 2
        if align_corners:
            return doubled / dims.maximum(length - 1, 1) - 1
        return (doubled + 1) / length - 1

    axes = [coordinates(length) for length in space]

    def element(n: Dim, *i: Dim) -> Scalar:
        total = matrices[n, i[-1], count]
        for axis, values in enumerate(axes):  # The matrices' columns run x, y, z.
            total += matrices[n, i[-1], count - 1 - axis] * values[i[axis]]
        return total

    return ir.Map([batch, *space, count], element)
