"""Weights of a few bits each, with a scale for every block. They stay that small in the model."""

import math
from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Scalar, Tensor, Unsupported
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT64, UINT8
from graphkiln.pipeline.ops.matmul import matmul
from graphkiln.pipeline.ops.microsoft import DOMAIN
from graphkiln.pipeline.ops.operands import with_shape
from graphkiln.pipeline.ops.registry import lowering

_INT8_LEVEL = 4  # The accuracy_level that lets activations be rounded to 8 bits.


@dataclass(frozen=True)
class BlockProduct(ir.Problem):
    """`a @ weights.T + bias`, where a weight is its code less a zero point, times a scale."""

    a: Tensor  # Float32 [rows, depth].
    codes: Tensor  # [columns, bytes], lowest bits first. Like the next two, they are weights.
    scales: Tensor  # [columns, blocks]
    zero_points: Tensor | None  # Likewise, or None for the middle code.
    bias: Tensor | None
    bits: int
    block: int
    may_round: bool  # Whether `a` may be rounded to 8 bits.

    def results(self) -> list[ir.TensorType]:
        return [(FLOAT32, (self.a.shape[0], self.codes.shape[0]))]


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Split each byte of the last axis into codes, the lowest bits first."""
    shifts = (ir.arange(8 // bits) * bits).cast(UINT8)
    codes = ir.apply("shift_right", ir.unsqueeze(packed, -1), shifts) & (2**bits - 1)
    return ir.reshape(codes, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))


def _check_format(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8) or block_size < 16 or block_size.bit_count() != 1:
        raise Unsupported(f"it has codes of {bits} bits in blocks of {block_size}")


@lowering("MatMulNBits", domain=DOMAIN, widen=False)
def matmul_n_bits(
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # It permits less than float32, and demands nothing.
) -> Tensor:
    _check_format(bits, block_size)
    if groups or codes.size == 0:
        raise Unsupported("its weights are reordered or left out")
    ir.require_equal(a.shape[-1], K, "the inner sizes of its matrices")
    constant = all(ir.is_weight(x) for x in (codes, scales, zero_points) if x)
    blocks = math.ceil(K / block_size)
    codes = ir.reshape(codes, [N, blocks * block_size * bits // 8])
    scales = ir.reshape(scales, [N, blocks]).cast(FLOAT32)
    if zero_points and zero_points.dtype is UINT8:
        packed = ir.reshape(zero_points, [N, math.ceil(blocks * bits / 8)])
        zero_points = ir.narrow(_unpacked(packed, bits), 1, 0, blocks)
    zeros = zero_points and ir.reshape(zero_points, [N, blocks]).cast(FLOAT32)
    bias = bias and with_shape(bias, [N], "bias").cast(FLOAT32)
    if not constant:
        levels = ir.reshape(_unpacked(codes, bits), [N, blocks, block_size]).cast(FLOAT32)
        levels -= ir.unsqueeze(zeros, 2) if zeros else 2 ** (bits - 1)
        weights = ir.reshape(levels * ir.unsqueeze(scales, 2), [N, blocks * block_size])
        y = matmul(a.cast(FLOAT32), ir.transpose(ir.narrow(weights, 1, 0, K), [1, 0]))
        return (y + bias if bias else y).cast(a.dtype)
    rows = ir.reshape(a.cast(FLOAT32), [dims.product(a.shape[:-1]), K])
    may_round = accuracy_level == _INT8_LEVEL
    y = ir.solve(BlockProduct(rows, codes, scales, zeros, bias, bits, block_size, may_round))
    return ir.reshape(y, (*a.shape[:-1], N)).cast(a.dtype)


@lowering("GatherBlockQuantized", domain=DOMAIN, widen=False)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    _check_format(bits, block_size)
    axis, blocked = (ir.normal_axis(n, data.rank) for n in (gather_axis, quantize_axis))
    in_bytes = data.dtype is UINT8
    if data.dtype.is_float or (in_bytes and (axis, blocked) != (0, data.rank - 1)):
        raise Unsupported("its codes are floats, or are not packed along their blocks")
    if axis == blocked and in_bytes:
        raise Invalid("it gathers along the axis that is packed")
    per_byte = 8 // bits if in_bytes else 1
    shape = (*data.shape[:-1], data.shape[-1] * per_byte)
    blocks = ir.replaced(shape, blocked, dims.ceil_div(shape[blocked], block_size))
    scales = with_shape(scales, blocks, "scales")
    if zero_points:
        stored = (*blocks[:-1], dims.ceil_div(blocks[-1], per_byte))
        zero_points = with_shape(zero_points, stored, "zero points")
    size, indices = shape[axis], indices.cast(INT64)
    ir.require(size - 1, "its table is empty")
    places, end = ir.where(indices < 0, indices + size, indices), axis + indices.rank

    def code(x: Tensor, index: tuple[Dim, ...]) -> Scalar:
        byte = x[(*index[:-1], index[-1] // per_byte)]
        if in_bytes:
            byte = ir.apply("shift_right", byte, index[-1] % per_byte * bits) & (2**bits - 1)
        return byte.cast(FLOAT32)

    def element(*i: Dim) -> Scalar:
        place = places[i[axis:end]]
        at = (*i[:axis], ir.lookup(place, size), *i[end:])
        block = ir.replaced(at, blocked, at[blocked] // block_size)
        zero = code(zero_points, block) if zero_points else 2 ** (bits - 1) * in_bytes
        value = (code(data, at) - zero) * scales[block].cast(FLOAT32)
        return ir.where((place >= 0) & (place < size), value, 0)

    return ir.Map(ir.replaced(shape, axis, *indices.shape), element).cast(scales.dtype)
