"""Checks that a debugging build makes as it runs."""

import math

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.registry import lowering


@lowering("OverflowCheck", domain=OWN_DOMAIN, widen=False)
def overflow_check(result: Tensor, *operands: Tensor, op: str) -> Tensor:
    """Pass a result on. Infinities that the operands brought, as masks do, are no overflow."""
    sound = _is_finite(result)
    for operand in operands:
        sound = sound | ~_is_finite(operand)
    ir.require_all(sound, f"its {op} made infinity or NaN from finite inputs")
    return result


def _is_finite(x: Tensor) -> Tensor:
    return ir.reduce_min(abs(x.cast(x.dtype.wide)) < math.inf)
