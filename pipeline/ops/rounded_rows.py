"""How calibrated int8 rounds the input of a matrix product: each row with a scale of its own."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.registry import lowering

T = TypeVar("T")


@dataclass(frozen=True)
class Smoothing(Generic[T]):
    """`x * factors + shifts`, which gives the channels of a row like sizes and means of zero."""

    factors: T
    shifts: T


@lowering("RoundRows", domain=OWN_DOMAIN)
def round_rows(x: Tensor, factors: Tensor, shifts: Tensor) -> Tensor:
    """Smooth each row, and round it to 256 levels that span its elements and 0."""
    x = x * factors + shifts
    low = ir.minimum(ir.reduce_min(x, -1, keepdims=True), 0)
    high = ir.maximum(ir.reduce_max(x, -1, keepdims=True), 0)
    # The sum is zero, but one NaN or infinity makes it, and so the whole row, NaN.
    scale = (high - low) / 255 + ir.reduce_sum(x - x, -1, keepdims=True)
    return ir.round_even((x - low) / ir.maximum(scale, 2.0**-126)) * scale + low
