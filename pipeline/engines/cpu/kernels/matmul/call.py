"""The call of matmul.h."""

from collections.abc import Iterator
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Field, Operand, Tensor
from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    Accuracy,
    Candidate,
    Choice,
    Settings,
    favour,
)
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Shape
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.ops.products import MatrixProduct

_BATCH_RANK = c_constant("matmul.h", "KILN_BATCH_RANK")
_FEW_ROWS = 32  # Matrices so short are stacked, so that they share the packing of their operand.


def matmul(p: MatrixProduct, settings: Settings) -> Iterator[Candidate]:
    return matmul_candidates("matmul", p, Accuracy.PLAIN)


def matmul_candidates(kernel: str, p: MatrixProduct, accuracy: Accuracy) -> Iterator[Candidate]:
    """Offer a kernel that takes `kiln_matmul_arguments`."""
    yield Candidate(
        Choice(kernel), partial(_call, kernel, p.a, p.b, p.sums.shape), accuracy=accuracy
    )
    if p.b.rank == 2 < p.a.rank:
        cost = favour(dims.typical(p.a.shape[-2]) < _FEW_ROWS)
        yield Candidate(
            Choice.of(kernel, stacked=1), partial(_stack, kernel, p), cost, accuracy=accuracy
        )


def _stack(kernel: str, p: MatrixProduct) -> Tensor:
    rows = ir.reshape(p.a, [dims.product(p.a.shape[:-1]), p.a.shape[-1]])
    return ir.reshape(_call(kernel, rows, p.b, (rows.shape[0], p.b.shape[1])), p.sums.shape)


def _call(kernel: str, a: Tensor, b: Tensor, shape: Shape) -> Tensor:
    *batch, rows, columns = shape
    if len(batch) > _BATCH_RANK:
        batch = [dims.product(batch[: 1 - _BATCH_RANK]), *batch[1 - _BATCH_RANK :]]

    def flat(x: Tensor) -> Tensor:
        whole = ir.broadcast_to(x.cast(FLOAT32), (*shape[:-2], *x.shape[-2:]))
        return ir.reshape(whole, (*batch, *x.shape[-2:]))

    def strides(name: str, *last: str | None) -> tuple[str | None, ...]:
        return (*(f"{name}_batch_strides[{axis}]" for axis in range(len(batch))), *last)

    depth = a.shape[-1]
    fields: dict[str, Field] = {"rows": rows, "depth": depth, "columns": columns}
    fields |= {"batch_rank": len(batch)} | {f"batches[{n}]": size for n, size in enumerate(batch)}
    operands = [
        Operand("a", flat(a), strides("a", "a_row_stride", "a_step_stride")),
        Operand("b", flat(b), strides("b", "b_step_stride", "b_column_stride")),
    ]
    out = ir.Out("c", FLOAT32, (*batch, rows, columns), strides("c", "c_stride", None))
    (y,) = ir.call(kernel, operands, [out], fields, flops=2 * dims.product(shape) * depth)
    return ir.reshape(y, shape)
