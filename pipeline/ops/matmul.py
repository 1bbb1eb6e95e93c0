"""Matrix products. Tiny ones and those of other types than float32 and bytes stay loops."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT8, INT32, UINT8
from graphkiln.pipeline.ops.products import IntegerLinear, MatrixProduct, Part
from graphkiln.pipeline.ops.quantization import to_codes
from graphkiln.pipeline.ops.registry import lowering

EXACT_TERMS = 2**24 // 255**2  # float32 holds any sum of so many products of centred bytes.

_TINY = 32  # A right operand of so few elements fills too little of a tile.


def is_tiny(depth: Dim, columns: Dim) -> bool:
    """Tell whether a product is better left to loops, which can fuse with their neighbours."""
    return dims.proves(_TINY - depth * columns)


@lowering("MatMul", widen=False)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    rows = ir.unsqueeze(a, 0) if a.rank == 1 else a
    columns = ir.unsqueeze(b, 1) if b.rank == 1 else b
    if a.dtype.wide is FLOAT32:
        product = _float_product(rows.cast(FLOAT32), columns).cast(a.dtype)
    else:
        product = _loops(*_aligned(rows, columns))
    return ir.reshape(product, (*product.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:]))


def _float_product(a: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
    """Multiply in float32. A narrow `b` stays narrow if it is packed."""
    constant = ir.is_weight(b) and b.rank == 2
    b = ir.transpose(b, [1, 0]) if transposed else b
    loops = _loops(*_aligned(a, b.cast(FLOAT32)))
    if is_tiny(*b.shape[-2:]) or 0 in loops.shape:
        return loops
    return ir.solve(MatrixProduct(a, b, constant, loops))


def _aligned(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    ir.require_equal(a.shape[-1], b.shape[-2], "the inner sizes of its matrices")
    batch = ir.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return ir.broadcast_to(a, (*batch, *a.shape[-2:])), ir.broadcast_to(b, (*batch, *b.shape[-2:]))


def _loops(left: Tensor, right: Tensor) -> Tensor:
    def term(i: Index, k: Index) -> Scalar:
        return left[(*i[:-1], *k)] * right[(*i[:-2], *k, i[-1])]

    depth = left.shape[-1] if isinstance(left.shape[-1], int) else right.shape[-2]
    return ir.reduction("add", (*left.shape[:-1], right.shape[-1]), [depth], term)


@lowering("Gemm", widen=False)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.rank == 0 or b.rank != 2:
        raise ir.Invalid("its first input must have an axis, and its second must be a matrix")
    left = ir.unsqueeze(a, 0) if a.rank == 1 else ir.move_axis(a, -1, -2) if transA else a
    left = left.cast(a.dtype.wide)
    if left.dtype is FLOAT32:
        y = _float_product(left, b, transposed=bool(transB))
    elif left.dtype.is_float or (alpha % 1, beta % 1) == (0, 0):
        y = matmul(left, ir.transpose(b, [1, 0] if transB else [0, 1]))
    else:
        raise ir.Unsupported("it scales integers by a fraction")
    y = ir.reshape(y, y.shape[1:]) if a.rank == 1 else y
    y = y if alpha == 1 else y * alpha
    if c and beta:
        y += ir.broadcast_to(c.cast(y.dtype) if beta == 1 else c.cast(y.dtype) * beta, y.shape)
    return y.cast(a.dtype)


@lowering("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    left, right = a.cast(INT32), b.cast(INT32)
    left = left - _per_row(a_zero_point, a).cast(INT32) if a_zero_point else left
    right = right - b_zero_point.cast(INT32) if b_zero_point else right
    constant = ir.is_weight(b) and (b_zero_point is None or ir.is_weight(b_zero_point))
    plain = b.rank == 2 and (a_zero_point is None or a_zero_point.size == 1)
    if not (constant and plain and {a.dtype, b.dtype} <= {INT8, UINT8}) or is_tiny(*b.shape):
        return _exact_product(left, right)
    part = Part(b, zero_points=b_zero_point)
    return ir.solve(IntegerLinear(a, [part], zero_point=a_zero_point, sums=matmul(left, right)))


def _exact_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply centred bytes in float32, in slices of the depth whose sums it holds exactly."""
    if min(left.rank, right.rank) < 2 or is_tiny(*right.shape[-2:]):
        return matmul(left, right)
    left, right = _aligned(left.cast(FLOAT32), right.cast(FLOAT32))
    depth = left.shape[-1]
    count = dims.maximum(dims.ceil_div(depth, EXACT_TERMS), 1)
    length = dims.ceil_div(depth, count)

    def sliced(x: Tensor, axis: int) -> Tensor:
        padding = ir.replaced([0] * x.rank, axis, count * length - depth)
        padded = ir.pad(x, [0] * x.rank, padding, 0)
        shape = (count, *ir.replaced(x.shape, axis, length))
        return ir.Map(shape, lambda n, *i: padded[ir.replaced(i, axis, n * length + i[axis])])

    return ir.reduce_sum(
        matmul(sliced(left, left.rank - 1), sliced(right, right.rank - 2)).cast(INT32), 0
    )


@lowering("QLinearMatMul", widen=False)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    if not all(x.dtype.is_integer for x in (a, b, y_zero_point)):
        raise ir.Unsupported("its operands are not integers")
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    scales = _per_row(a_scale, a).cast(FLOAT32) * b_scale.cast(FLOAT32)
    levels = sums.cast(FLOAT32) * (scales / _per_row(y_scale, a).cast(FLOAT32))
    return ir.broadcast_to(
        to_codes(levels, _per_row(y_zero_point, a), y_zero_point.dtype), sums.shape
    )


def _per_row(values: Tensor, a: Tensor) -> Tensor:
    """A vector that goes with the left operand has an entry for each row."""
    if values.size == 1:
        return ir.reshape(values, [])
    return ir.unsqueeze(values, 1) if values.rank == 1 and a.rank > 1 else values
