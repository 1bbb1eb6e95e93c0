"""Matrix products."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Scalar, Tensor
from graphkiln.pipeline.ops.registry import lowering


@lowering("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    rows = ir.unsqueeze(a, 0) if a.rank == 1 else a
    columns = ir.unsqueeze(b, 1) if b.rank == 1 else b
    depth = ir.require_equal(rows.shape[-1], columns.shape[-2], "the inner sizes of its matrices")
    batch = ir.broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
    left = ir.broadcast_to(rows, (*batch, *rows.shape[-2:]))
    right = ir.broadcast_to(columns, (*batch, *columns.shape[-2:]))

    def term(i: Index, k: Index) -> Scalar:
        return left[(*i[:-1], *k)] * right[(*i[:-2], *k, i[-1])]

    product = ir.reduction("add", (*left.shape[:-1], right.shape[-1]), [depth], term)
    return ir.reshape(product, (*batch, *a.shape[-2:-1], *b.shape[1:][-1:]))


@lowering("Gemm")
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
    y = matmul(
        ir.transpose(a, [1, 0] if transA else [0, 1]), ir.transpose(b, [1, 0] if transB else [0, 1])
    )
    y = y if alpha == 1 else y * alpha
    return y + ir.broadcast_to(c if beta == 1 else c * beta, y.shape) if c and beta else y
