"""Products with constant matrices side by side, as gemm.h and integer_gemm.h both take them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Field, Operand, Tensor
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import epilogue_fields
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32, Array
from graphkiln.pipeline.ops.products import ConstantProduct, Part

Unpacked = Sequence[tuple[Any, Any, Any, float]]
"""Each part's weights, scales, zero points and alpha. A packing gets the tensors as arrays."""


def call_product(
    kernel: str, p: ConstantProduct, operands: list[Operand], fields: dict[str, Field]
) -> Tensor:
    """Add the sizes, the epilogue and the result to a kernel's own arguments, and call it."""
    ((dtype, shape),) = p.results()
    rows, depth, columns = dims.product(shape[:-1]), p.parts[0].weights.shape[0], shape[-1]
    if any(part.bias for part in p.parts):
        operands.append(Operand("epilogue.bias", joined_bias(p.parts)))
    if p.residual:
        term = ir.reshape(p.residual, [rows, columns])
        operands.append(Operand("epilogue.residual", term, ("epilogue.residual_stride", None)))
    out = ir.Out("c", dtype, (rows, columns), ("c_stride", None))
    fields = {"rows": rows, "depth": depth, "columns": columns, **fields}
    fields |= epilogue_fields(p.epilogue)
    (y,) = ir.call(kernel, operands, [out], fields, flops=2 * rows * depth * columns)
    return ir.reshape(y, shape)


def unpacked(parts: Sequence[Part]) -> Unpacked:
    return [(part.weights, part.scales, part.zero_points, part.alpha) for part in parts]


def joined_weights(parts: Unpacked) -> Array:
    matrices: list[Array] = [matrix for matrix, *_ in parts]
    return matrices[0] if len(parts) == 1 else np.concatenate(matrices, axis=1)


def joined_scales(parts: Unpacked) -> Array:
    return np.concatenate(
        [_per_column(scales, w, 1).astype(np.float32) * alpha for w, scales, _, alpha in parts]
    )


def joined_zero_points(parts: Unpacked) -> Array:
    return np.concatenate([_per_column(zero_points, w, 0) for w, _, zero_points, _ in parts])


def _per_column(values: Array | None, matrix: Array, default: int) -> Array:
    return np.broadcast_to(default if values is None else values.ravel(), matrix.shape[1])


def joined_bias(parts: Sequence[Part]) -> Tensor:
    biases = [part.biases() for part in parts]
    if all(part.bias is None or ir.is_weight(part.bias) for part in parts):
        shape = [sum(part.columns for part in parts)]
        return ir.packed(FLOAT32, shape, np.concatenate, biases)
    return ir.concat(biases, 0)
