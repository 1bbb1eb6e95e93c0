"""The candidates, the weights and the calls of block_gemm.h and nibble_gemm.h."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Operand, Out, Tensor
from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    PREFERRED,
    Accuracy,
    Candidate,
    Choice,
    Settings,
)
from graphkiln.pipeline.engines.cpu.kernels.tiles.panels import pack_panels
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import UINT8, UINT32, Array
from graphkiln.pipeline.ops.microsoft.blocks import BlockProduct

_NIBBLE_RUN = c_constant("nibble_gemm.c", "RUN")


def block_products(problem: BlockProduct, settings: Settings) -> Iterator[Candidate]:
    call = partial(_call, problem, settings.target.panel)
    yield Candidate(
        Choice("block_gemm"),
        partial(call, "block_gemm", bits=problem.bits),
        accuracy=Accuracy.PLAIN,
    )
    may_round = problem.may_round and not settings.options.plain_arithmetic
    whole_runs = problem.a.shape[1] % _NIBBLE_RUN == 0 and problem.block % _NIBBLE_RUN == 0
    if may_round and problem.bits == 4 and whole_runs:
        yield Candidate(
            Choice("nibble_gemm"), partial(call, "nibble_gemm"), PREFERRED, accuracy=Accuracy.NARROW
        )


def _call(problem: BlockProduct, panel: int, kernel: str, **own_fields: int) -> list[Tensor]:
    (rows, depth), columns = problem.a.shape, problem.codes.shape[0]
    tables = {"codes": problem.codes, "scales": problem.scales, "zero_points": problem.zero_points}
    operands = [Operand(name, _in_panels(x, panel)) for name, x in tables.items() if x]
    operands.append(Operand("a", problem.a, ("a_stride", None)))
    operands += [Operand("epilogue.bias", problem.bias)] if problem.bias else []
    out = Out("c", *problem.results()[0], ("c_stride", None))
    fields = {"rows": rows, "depth": depth, "columns": columns, "block": problem.block}
    return ir.call(kernel, operands, [out], fields | own_fields, flops=2 * rows * depth * columns)


def _in_panels(x: Tensor, panel: int) -> Tensor:
    """Store `[column, step]` as `[panel, step, column in its panel]`. Bytes go four to a step."""
    columns, steps = dims.static(x.shape) or ()
    dtype, steps = (UINT32, steps // 4) if x.dtype is UINT8 else (x.dtype, steps)
    return ir.packed(dtype, (math.ceil(columns / panel), steps, panel), _pack, x, panel)


def _pack(array: Array, panel: int) -> Array:
    steps = np.ascontiguousarray(array).view(np.uint32) if array.dtype == np.uint8 else array
    return pack_panels(steps.T, panel)
