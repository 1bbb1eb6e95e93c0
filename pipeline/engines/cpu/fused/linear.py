"""Products with constant matrices, and look-ups in their packed weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernels.gemm.call import PackedColumns
from graphkiln.pipeline.engines.fused import Fused, T
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Shape
from graphkiln.pipeline.graph.dtypes import DType
from graphkiln.pipeline.graph.model import Arithmetic
from graphkiln.pipeline.ops.epilogues import NO_EPILOGUE, Codes, Epilogue
from graphkiln.pipeline.ops.indexing import checked_indices
from graphkiln.pipeline.ops.products import FloatLinear, IntegerLinear, Part
from graphkiln.pipeline.ops.rounded_rows import Smoothing


@dataclass(frozen=True)
class Matrix(Generic[T]):
    """A `[depth, columns]` matrix: `(weights - zero_points) * scales`, or their transpose."""

    weights: T
    transposed: bool = False
    scales: T | None = None  # One, or one for each column; so too the zero points.
    zero_points: T | None = None

    def upright(self: "Matrix[Tensor]") -> Tensor:
        return ir.transpose(self.weights, [1, 0]) if self.transposed else self.weights


@dataclass(frozen=True)
class Product(Generic[T]):
    """One output of a Linear: `alpha * x @ matrix + beta * bias`, in the given shape."""

    matrix: Matrix[T]
    shape: Shape
    bias: T | None = None
    alpha: float = 1.0
    beta: float = 1.0

    def part(self: "Product[Tensor]") -> Part:
        m = self.matrix
        return Part(m.upright(), m.scales, m.zero_points, self.bias, self.alpha, self.beta)


@dataclass(frozen=True, kw_only=True)
class Linear(Fused[T], widen=False):
    """Products that share their left operand and their epilogue, as one call."""

    x: T
    x_scale: T | None = None
    x_zero_point: T | None = None
    smoothing: Smoothing[T] | None = None  # Gives each row of an integer product its own scale.
    residual: T | None = None
    products: Sequence[Product[T]]
    epilogue: Epilogue = NO_EPILOGUE
    integer: bool = False  # In 8 bits. A float32 `x` is then quantized as it is read.
    codes: Codes | None = None  # Rounds an integer product to bytes.
    batch: Dim = 0  # The model's batch size, or 0.

    def lower(self: "Linear[Tensor]") -> list[Tensor]:
        x, parts = self.x, [product.part() for product in self.products]
        shared = x, parts, self.residual, self.epilogue
        if self.integer:
            bare = IntegerLinear(*shared, self.x_scale, self.x_zero_point)
            y = ir.solve(replace(bare, codes=self.codes, smoothing=self.smoothing))
        else:
            y = ir.solve(FloatLinear(*shared, _item_rows(x, self.batch)))
        outputs, start = [], 0
        for part, product in zip(parts, self.products, strict=True):
            outputs.append(ir.reshape(ir.narrow(y, -1, start, part.columns), product.shape))
            start += part.columns
        return outputs


def _item_rows(x: Tensor, batch: Dim) -> Dim:
    """Count the consecutive rows that surely belong to one of the model's batch items."""
    if batch == 1:
        return dims.product(x.shape[:-1])
    return 0 if x.rank < 3 or batch in x.shape[1:-1] else dims.product(x.shape[1:-1])


@dataclass(frozen=True)
class GatherPacked(Fused[T], widen=False):
    """Looks up columns of a matrix as Linear packs it, so that the file holds it once."""

    matrix: Matrix[T]
    indices: T
    to: DType
    packed_for: Arithmetic  # That of the Linear.

    def lower(self: "GatherPacked[Tensor]") -> Tensor:
        matrix = self.matrix.upright()
        places = checked_indices(self.indices, matrix.shape[1])
        return ir.solve(PackedColumns(matrix, self.matrix.scales, places, self.to, self.packed_for))
