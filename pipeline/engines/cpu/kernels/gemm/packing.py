"""The constant operand of gemm.h."""

from collections.abc import Sequence

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernel_files import c_enum
from graphkiln.pipeline.engines.cpu.kernels.gemm import strassen
from graphkiln.pipeline.engines.cpu.kernels.gemm.strassen import CHUNK, Floats
from graphkiln.pipeline.engines.cpu.kernels.subnormals.lifting import find_tiny_weights
from graphkiln.pipeline.engines.cpu.kernels.tiles.panels import pack_panels
from graphkiln.pipeline.engines.cpu.kernels.tiles.parts import (
    Unpacked,
    joined_scales,
    joined_weights,
    unpacked,
)
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT32, Array, DType
from graphkiln.pipeline.ops.products import Part

Storage = c_enum("gemm.h", "kiln_storage")
STORAGES = {
    "float32": Storage.FP32,
    "float16": Storage.FP16,
    "bfloat16": Storage.BF16,
    "int8": Storage.INT8,
}


def packed_weights(parts: Sequence[Part], target: Target, for_strassen: bool) -> dict[str, Tensor]:
    """Return the arrays of `kiln_gemm_arguments` that describe B, under their names there."""
    dtype, panel = parts[0].weights.dtype, target.panel
    depth, columns = dims.typical(parts[0].weights.shape[0]), sum(part.columns for part in parts)
    scaled = any(part.scales or part.alpha != 1 for part in parts)
    stored = columns + -columns % (2 * panel if for_strassen else panel)
    types: dict[str, tuple[DType, tuple[int, ...]]]
    types = {"weights": (dtype, (stored // panel, depth, panel))}
    extras = {
        "column_scales": stored if for_strassen or scaled else 0,
        "widening_scales": stored if for_strassen and dtype is not FLOAT32 else 0,
        "least_weights": strassen.bounds(depth) if for_strassen else 0,
    }
    types |= {name: (FLOAT32, (size,)) for name, size in extras.items() if size}
    if dtype is FLOAT32:
        types["tiny_weights"] = (INT32, (1,))
    return ir.packed_together(types, _pack_parts, unpacked(parts), scaled, target, for_strassen)


def _pack_parts(
    parts: Unpacked, scaled: bool, target: Target, for_strassen: bool
) -> dict[str, Array]:
    pack = pack_for_strassen if for_strassen else pack_plainly
    return pack(joined_weights(parts), joined_scales(parts) if scaled else None, target)


def pack_plainly(matrix: Array, scales: Floats | None, target: Target) -> dict[str, Array]:
    """Pack a `[depth, columns]` matrix of any strides, keeping its type and its exact values.

    It is float32, float16, bfloat16 or int8, and stands for `matrix * scales`.
    """
    arrays = _weight_arrays(pack_panels(matrix, target.panel))
    return arrays if scales is None else arrays | {"column_scales": _padded(scales, target.panel)}


def pack_for_strassen(matrix: Array, scales: Floats | None, target: Target) -> dict[str, Array]:
    """The same, with the scales and the bounds that Strassen's method needs."""
    (depth, columns), is_wide = matrix.shape, matrix.dtype == np.float32
    survey = strassen.survey(matrix, scales, target)
    norms = survey.norms
    width = 2 * target.panel  # It takes panels two at a time.
    factors = _padded(1 / survey.divisors, width)
    weights = np.zeros((len(factors) // target.panel, depth, target.panel), matrix.dtype)
    for start in range(0, columns, CHUNK):
        chunk = matrix[:, start : start + CHUNK]
        if is_wide:
            chunk = chunk * factors[start : start + chunk.shape[1]]
        panels = pack_panels(chunk, target.panel)
        weights[start // target.panel :][: len(panels)] = panels
    arrays = _weight_arrays(weights) | {"least_weights": survey.least_weights}
    arrays["column_scales"] = _padded(norms if scales is None else norms * scales, width)
    return arrays if is_wide else arrays | {"widening_scales": factors}


def _weight_arrays(panels: Array) -> dict[str, Array]:
    verdict = {"tiny_weights": find_tiny_weights(panels)} if panels.dtype == np.float32 else {}
    return {"weights": panels} | verdict


def _padded(values: Array, unit: int) -> Floats:
    return np.pad(values.astype(np.float32), (0, -len(values) % unit))
