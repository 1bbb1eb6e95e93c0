"""The calls of bf16_gemm.h: products with constant matrices, and convolutions."""

import math
from collections.abc import Iterator
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Field, Operand, Scalar, Tensor
from graphkiln.pipeline.engines.cpu.kernels.bf16 import packing
from graphkiln.pipeline.engines.cpu.kernels.bf16.gates import gate_table
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    PREFERRED,
    USUAL,
    Accuracy,
    Candidate,
    Choice,
    Settings,
    favour,
)
from graphkiln.pipeline.engines.cpu.kernels.convolution import arguments
from graphkiln.pipeline.engines.cpu.kernels.convolution.arguments import Arguments
from graphkiln.pipeline.engines.cpu.kernels.gemm.call import PackedColumns
from graphkiln.pipeline.engines.cpu.kernels.tiles import parts
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import epilogue_fields
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Shape
from graphkiln.pipeline.graph.dtypes import BFLOAT16, FLOAT32
from graphkiln.pipeline.graph.model import Arithmetic
from graphkiln.pipeline.ops.convolution import Convolution
from graphkiln.pipeline.ops.epilogues import Epilogue
from graphkiln.pipeline.ops.operands import as_weight
from graphkiln.pipeline.ops.products import FloatLinear
from graphkiln.pipeline.ops.windows import Axis

# The features for which bf16_block.c has a micro-kernel, and its speed over fp32's: as measured on
# Zen 5 and on Emerald Rapids, and for Arm by llvm-mca (benchmarks/arm_loops.py).
_SPEEDS = {"avx512_bf16": 2, "amx_bf16": 8, "bf16": 3.5}
_BAND_KILOBYTES = (512, 256, 1024)  # The first is the usual one.
_MOVE_COST = 3  # To copy or store a vector, in fp32 multiply-adds of one.


def computes_in_bf16(arithmetic: Arithmetic, target: Target) -> bool:
    return arithmetic is Arithmetic.BF16 and any(map(target.has, _SPEEDS))


def bf16_product(p: FloatLinear, settings: Settings) -> Iterator[Candidate]:
    if computes_in_bf16(p.arithmetic, settings.target):
        # A few rows are bound by reading the weights, which must not grow for that.
        may_be_few = dims.low(dims.product(p.x.shape[:-1])) <= 2
        cost = favour(p.parts[0].weights.dtype.size > 1 or not may_be_few)
        for size in _BAND_KILOBYTES:
            lower = partial(_multiply, p, size, settings.target)
            yield Candidate(
                Choice.of("bf16", band_kilobytes=size), lower, cost, accuracy=Accuracy.NARROW
            )


def bf16_convolution(c: Convolution, settings: Settings) -> Iterator[Candidate]:
    if computes_in_bf16(c.arithmetic, settings.target) and c.filters.constant:
        cost = convolution_cost(c, settings.target)
        for size in _BAND_KILOBYTES:
            lower = partial(_convolve, c, size, settings.target)
            yield Candidate(
                Choice.of("bf16", band_kilobytes=size), lower, cost, accuracy=Accuracy.NARROW
            )


def bf16_columns(p: PackedColumns, settings: Settings) -> Iterator[Candidate]:
    def look_up() -> Tensor:
        panels = packing.packed_matrices([p.matrix], settings.target)
        depth, columns = p.matrix.shape

        def element(*index: Dim) -> Scalar:
            column = ir.lookup(p.places[index[:-1]], columns)
            return packing.packed_element(panels, index[-1], column).cast(p.dtype)

        return ir.Map((*p.places.shape, depth), element)

    exact = p.matrix.dtype is BFLOAT16 and not p.scales
    if exact and computes_in_bf16(p.packed_for, settings.target):
        yield Candidate(Choice("bf16"), look_up, PREFERRED, accuracy=Accuracy.NARROW)


def convolution_cost(c: Convolution, target: Target) -> float:
    """Estimate `bf16_gemm`'s time over the direct fp32 kernel's, from a pixel of one group."""
    groups, filters, channels, *window = map(dims.typical, c.filters.weights.shape)
    if groups == 1 and set(window) == {1}:
        return PREFERRED
    taps, vectors = math.prod(window), (filters + -filters % packing.PANEL) // target.lanes
    run = window[-1] if groups == 1 else 1  # So many taps are copied together.
    copies = taps / run * math.ceil(run * channels / (2 * target.lanes))
    speed = max(speed for feature, speed in _SPEEDS.items() if target.has(feature))
    products = max(taps * channels * vectors, 1)
    return USUAL * (1 / speed + _MOVE_COST * (copies + vectors) / products)


def _multiply(p: FloatLinear, band_kilobytes: int, target: Target) -> Tensor:
    rows, depth, columns = dims.product(p.shape[:-1]), p.parts[0].weights.shape[0], p.shape[-1]
    x = ir.reshape(p.x, [rows, depth])
    operands = [
        Operand("input", x, ("window.width.pitch", None), "input_is_narrow", rounds=True),
        Operand("weights", packing.packed_matrices([part.weights for part in p.parts], target)),
    ]
    fields = arguments.window_fields(1, [Axis(1, 1, taps=1)] * 2 + [Axis(rows, rows, taps=1)])
    fields |= {"groups": 1, "channels": depth, "filters": columns, "band_kilobytes": band_kilobytes}
    scales = None
    if any(part.scales or part.alpha != 1 for part in p.parts):
        unpacked = parts.unpacked(p.parts)
        scales = ir.packed(FLOAT32, [dims.typical(columns)], parts.joined_scales, unpacked)
    bias = parts.joined_bias(p.parts) if any(part.bias for part in p.parts) else None
    residual = p.residual and ir.reshape(p.residual, [rows, columns])
    given = Arguments(operands, fields) | _finish(scales, bias, residual, p.epilogue, target)
    out = _result((rows, columns))
    (y,) = ir.call("bf16_gemm", given.operands, [out], given.fields, flops=2 * x.size * columns)
    return ir.reshape(y, p.shape)


def _convolve(c: Convolution, band_kilobytes: int, target: Target) -> Tensor:
    weights = packing.packed_filters(c.filters.weights, target)
    return call_convolution("bf16_gemm", c, weights, band_kilobytes, target)


def call_convolution(
    kernel: str, c: Convolution, weights: Tensor, band_kilobytes: int, target: Target
) -> Tensor:
    """Call a kernel that takes `kiln_bf16_gemm_arguments`.

    Winograd's counts as rounding its input too, though it rounds only sums of four pixels.
    """
    groups, filters, channels = c.filters.weights.shape[:3]
    x = arguments.channels_last(c)
    operands = [
        Operand("input", x, arguments.PITCHES, "input_is_narrow", rounds=True),
        Operand("weights", weights),
    ]
    fields: dict[str, Field] = {"groups": groups, "channels": channels, "filters": filters}
    fields |= arguments.window_fields(c.x.shape[0], arguments.three_axes(c))
    fields["band_kilobytes"] = band_kilobytes
    scales = c.filters.scales and as_weight(c.filters.scales)
    given = Arguments(operands, fields)
    given |= _finish(scales, c.filters.bias, arguments.residual(c), c.epilogue, target)
    out = _result((c.shape[0], *c.shape[2:], c.shape[1]))
    (y,) = ir.call(kernel, given.operands, [out], given.fields, flops=c.flops)
    return ir.move_axis(y, -1, 1)


def _finish(
    scales: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    epilogue: Epilogue,
    target: Target,
) -> Arguments:
    """Return the members of `bf16_result`, but for the result itself."""
    vectors = {"output.scales": scales, "output.epilogue.bias": bias}
    vectors["output.gate"] = gate_table(epilogue, target)
    operands = [Operand(name, vector) for name, vector in vectors.items() if vector]
    if residual:
        strides = _by_row(residual.rank, "output.epilogue.residual_stride")
        name = "output.epilogue.residual"
        operands.append(Operand(name, residual, strides, "output.residual_is_narrow"))
    return Arguments(operands, epilogue_fields(epilogue, "output.epilogue."))


def _result(shape: Shape) -> ir.Out:
    strides = _by_row(len(shape), "output.stride")
    return ir.Out("output.data", FLOAT32, shape, strides, narrow_flag="output.is_narrow")


def _by_row(rank: int, stride: str) -> tuple[str | None, ...]:
    return (*[None] * (rank - 2), stride, None)
