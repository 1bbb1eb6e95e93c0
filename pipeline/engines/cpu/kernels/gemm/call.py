"""The call of gemm.h, and the problems that can be put as its product."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import CName, Operand, Scalar, Tensor
from graphkiln.pipeline.engines.cpu.kernels.amx.splitting import split_fields
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    Accuracy,
    Candidate,
    Choice,
    Settings,
    Tuning,
    blockings,
    favour,
    tuned,
)
from graphkiln.pipeline.engines.cpu.kernels.gemm import strassen
from graphkiln.pipeline.engines.cpu.kernels.gemm.packing import STORAGES, packed_weights
from graphkiln.pipeline.engines.cpu.kernels.tiles.parts import call_product
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, DType
from graphkiln.pipeline.graph.model import Arithmetic
from graphkiln.pipeline.ops.products import FloatLinear, MatrixProduct, Part


def gemm(p: FloatLinear, settings: Settings) -> Iterator[Candidate]:
    weights, rows = p.parts[0].weights, dims.product(p.x.shape[:-1])

    def lower(for_strassen: bool, tuning: Tuning) -> Tensor:
        packed = packed_weights(p.parts, settings.target, for_strassen)
        operands = [Operand("a", ir.reshape(p.x, [rows, weights.shape[0]]), ("a_stride", None))]
        operands += [Operand(name, array) for name, array in packed.items()]
        storage = CName(f"KILN_{STORAGES[weights.dtype.name].name}")
        fields = split_fields(p, settings) | {"storage": storage, "item_rows": p.item_rows}
        return call_product("gemm", p, operands, {**fields, **tuning})

    tunings = blockings("rows", (64, 512), dims.high(rows))
    yield from tuned("gemm", partial(lower, False), tunings, accuracy=Accuracy.PLAIN)
    if (cost := _strassen_cost(p.parts, settings)) is not None:
        tunings = strassen.tunings(dims.high(rows), dims.typical(weights.shape[0]), settings.target)
        yield from tuned("strassen", partial(lower, True), tunings, cost, accuracy=Accuracy.GUARDED)


def product_as_linear(p: MatrixProduct, settings: Settings) -> Iterator[Candidate]:
    if p.constant and p.b.dtype.name in STORAGES:
        cost = favour(p.b.shape[1] != 1)
        yield Candidate(
            Choice("linear"),
            lambda: ir.solve(FloatLinear(p.a, [Part(p.b)])),
            cost,
            accuracy=Accuracy.GUARDED,
        )


@dataclass(frozen=True)
class PackedColumns(ir.Problem):
    """Columns of a matrix that a product takes too, so that the file holds it once."""

    calls_kernel: ClassVar[bool] = False

    matrix: Tensor
    scales: Tensor | None  # One, or one for each column.
    places: Tensor
    dtype: DType
    packed_for: Arithmetic = Arithmetic.FP32  # That of the product.

    def results(self) -> list[ir.TensorType]:
        return [(self.dtype, (*self.places.shape, self.matrix.shape[0]))]


def packed_columns(p: PackedColumns, settings: Settings) -> Iterator[Candidate]:
    def look_up(packed: dict[str, Tensor]) -> Tensor:
        panels, (depth, columns) = packed["weights"], p.matrix.shape
        factors = packed.get("column_scales") if p.matrix.dtype is FLOAT32 else None
        if p.scales:
            factors = ir.broadcast_to(ir.reshape(p.scales, [p.scales.size]), [columns])

        def element(*index: Dim) -> Scalar:
            column, width = ir.lookup(p.places[index[:-1]], columns), panels.shape[2]
            value = panels[column // width, index[-1], column % width].cast(p.dtype)
            return value * factors[column] if factors else value

        return ir.Map((*p.places.shape, depth), element)

    def lower(for_strassen: bool) -> Tensor:
        return look_up(packed_weights([Part(p.matrix)], settings.target, for_strassen))

    yield Candidate(Choice("gemm"), partial(lower, False), accuracy=Accuracy.PLAIN)
    if (cost := _strassen_cost([Part(p.matrix)], settings)) is not None:
        yield Candidate(Choice("strassen"), partial(lower, True), cost, accuracy=Accuracy.GUARDED)


def _strassen_cost(parts: Sequence[Part], settings: Settings) -> float | None:
    """Weights packed for Strassen's method still get plain sums where its guard or the rows ask."""
    depth, columns = dims.typical(parts[0].weights.shape[0]), sum(part.columns for part in parts)
    if settings.options.plain_arithmetic or not strassen.fits(depth):
        return None
    return favour(strassen.pays(depth, columns, settings.target))
