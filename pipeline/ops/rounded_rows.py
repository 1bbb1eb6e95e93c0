"""How calibrated int8 rounds the input of a matrix product: each row with a scale of its own."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.graph.dtypes import FLOAT32, Array
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.registry import lowering

T = TypeVar("T")

# Mixing so many channels cuts the error of MiniLM's worst layer tenfold; mixing 16, fivefold.
MIXED_CHANNELS = 128


@dataclass(frozen=True)
class Smoothing(Generic[T]):
    """`x * factors + shifts`, which gives the channels of a row like sizes and means of zero."""

    factors: T
    shifts: T


@lowering("RoundRows", domain=OWN_DOMAIN)
def round_rows(x: Tensor, factors: Tensor, shifts: Tensor) -> Tensor:
    """Smooth each row, mix its channels, and round it to 127 levels on either side of zero."""
    x = _mixed(ir.broadcast_to(x * factors + shifts, [*x.shape[:-1], factors.size]))
    # The sum is zero, but one NaN or infinity makes it, and so the whole row, NaN.
    poison = ir.reduce_sum(x - x, -1, keepdims=True)
    scale = ir.reduce_max(abs(x), -1, keepdims=True) / 127 + poison
    return ir.round_even(x / ir.maximum(scale, 2.0**-126)) * scale


def mix(matrix: Array) -> None:
    """Give each whole block of rows a Hadamard transform, in place. That spreads an outlier."""
    for start in range(0, len(matrix) - MIXED_CHANNELS + 1, MIXED_CHANNELS):
        block = matrix[start : start + MIXED_CHANNELS]
        for distance in 2 ** np.arange(MIXED_CHANNELS.bit_length() - 1):
            first, second = block.reshape(-1, 2, distance, block.shape[1]).swapaxes(0, 1)
            difference = first - second
            first += second
            second[...] = difference


def _mixed(x: Tensor) -> Tensor:
    *rows, depth = x.shape
    assert isinstance(depth, int)
    blocks, rest = divmod(depth, MIXED_CHANNELS)
    if not blocks:
        return x
    mix(hadamard := np.eye(MIXED_CHANNELS))
    whole = ir.reshape(ir.narrow(x, -1, 0, depth - rest), [*rows, blocks, 1, MIXED_CHANNELS])
    sums = ir.reduce_sum(whole * ir.constant(hadamard, FLOAT32), -1)
    parts = ir.reshape(sums, [*rows, depth - rest]), ir.narrow(x, -1, depth - rest, rest)
    return ir.concat(parts, -1)
