"""Products with constant matrices, and look-ups in their packed weights."""

from collections.abc import Sequence
from typing import Any

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.engines.cpu.kernels.gemm.call import (
    Part,
    float_weights,
    integer_linear,
    linear,
)
from graphkiln.pipeline.engines.cpu.kernels.integer_gemm.packing import Codes
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import Epilogue
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Shape
from graphkiln.pipeline.graph.dtypes import BY_CODE, FLOAT32
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.indexing import checked_indices
from graphkiln.pipeline.ops.registry import lowering


@lowering("Linear", domain=OWN_DOMAIN, widen=False)
def fused_linear(
    x: Tensor,
    x_scale: Tensor | None,
    x_zero_point: Tensor | None,
    residual: Tensor | None,
    *operands: Any,
    transposed: Sequence[int],
    alphas: Sequence[float],
    betas: Sequence[float],
    shapes: Sequence[Shape],
    epilogue: Sequence[float],
    integer: int,
    batch: Dim,
    codes: Sequence[int] = (),
) -> list[Tensor]:
    """Each output is a part, and has four operands: weights, scales, zero points and bias."""
    parts = []
    for n, (flip, alpha, beta) in enumerate(zip(transposed, alphas, betas, strict=True)):
        weights, scales, zero_points, bias = operands[4 * n : 4 * n + 4]
        matrix = ir.transpose(weights, [1, 0]) if flip else weights
        parts.append(Part(matrix, scales, zero_points, bias, alpha, beta))
    finish = Epilogue.of(epilogue)
    if integer:
        y = integer_linear(
            x,
            parts,
            scale=x_scale,
            zero_point=x_zero_point,
            residual=residual,
            epilogue=finish,
            codes=Codes(*codes) if codes else None,
        )
    else:
        y = linear(x, parts, residual=residual, epilogue=finish, item_rows=_item_rows(x, batch))
    outputs, start = [], 0
    for part, shape in zip(parts, shapes, strict=True):
        outputs.append(ir.reshape(ir.narrow(y, -1, start, part.columns), shape))
        start += part.columns
    return outputs


def _item_rows(x: Tensor, batch: Dim) -> Dim:
    """Count the consecutive rows that surely belong to one of the model's batch items."""
    if batch == 1:
        return dims.product(x.shape[:-1])
    return 0 if x.rank < 3 or batch in x.shape[1:-1] else dims.product(x.shape[1:-1])


@lowering("GatherPacked", domain=OWN_DOMAIN, widen=False)
def gather_packed(
    weights: Tensor, scales: Tensor | None, indices: Tensor, *, transposed: int, to: int
) -> Tensor:
    """Look up columns of a matrix as `linear` packs it, so that the file holds it once."""
    part = Part(ir.transpose(weights, [1, 0]) if transposed else weights)
    stored = float_weights([part])
    panels, places = stored["weights"], checked_indices(indices, part.columns)
    factors = stored.get("column_scales") if weights.dtype is FLOAT32 else None
    if scales:
        factors = ir.broadcast_to(ir.reshape(scales, [scales.size]), [part.columns])

    def element(*index: Dim) -> Scalar:
        column, width = ir.lookup(places[index[:-1]], part.columns), panels.shape[2]
        value = panels[column // width, index[-1], column % width].cast(BY_CODE[to])
        return value * factors[column] if factors else value

    return ir.Map((*indices.shape, panels.shape[1]), element)
