"""The call of integer_gemm.h."""

from dataclasses import replace

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import CName, Field, Operand, Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.engines.cpu.kernels.integer_gemm.packing import packed_weights
from graphkiln.pipeline.engines.cpu.kernels.tiles.parts import call_product
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT8, UINT8
from graphkiln.pipeline.ops.epilogues import Activation, Codes
from graphkiln.pipeline.ops.products import IntegerLinear

_INPUTS = {
    FLOAT32: "KILN_QUANTIZE_DYNAMICALLY",
    UINT8: "KILN_UNSIGNED_BYTES",
    INT8: "KILN_SIGNED_BYTES",
}


def integer_gemm(p: IntegerLinear, settings: Settings) -> Tensor:
    arrays = packed_weights(p.parts, settings.target, wide_inputs=p.smoothing is not None)
    given = {"a": p.x, "a_scale": _stored(p.scale), "a_zero_point": _stored(p.zero_point), **arrays}
    if p.smoothing:
        given |= {
            "a_factors": p.smoothing.factors,
            "a_shifts": p.smoothing.shifts,
        }
    operands = [Operand(name, tensor) for name, tensor in given.items() if tensor]
    kind = "KILN_QUANTIZE_ROWS" if p.smoothing else _INPUTS[p.x.dtype]
    fields: dict[str, Field] = {"input": CName(kind)}
    if p.codes:
        fields |= {f"codes.{name}": value for name, value in codes_fields(p.codes).items()}
    # Where the source says how to quantize, each rounding that differs grows layer by layer.
    if p.epilogue.activation == Activation.GELU and not p.smoothing:
        p = replace(p, epilogue=replace(p.epilogue, activation=Activation.PRECISE_GELU))
    return call_product("integer_gemm", p, operands, fields)


def codes_fields(codes: Codes) -> dict[str, int]:
    """Return the members of `kiln_codes`."""
    return {"wanted": 1, "least": codes.least, "most": codes.most, "zero_point": codes.zero_point}


def _stored(x: Tensor | None) -> Tensor | None:
    """Keep a constant of one element in memory; as a literal it would need a loop to store it."""
    return ir.packed(x.dtype, [1], np.array, x) if x and ir.is_weight(x) else x
