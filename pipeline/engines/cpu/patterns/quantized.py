"""Finds the conversions around an operator that let it run on bytes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from graphkiln.pipeline.engines.cpu.patterns.epilogues import Tail
from graphkiln.pipeline.engines.cpu.patterns.exactness import is_power_of_two, is_round
from graphkiln.pipeline.engines.rule import Refuse, only_reader, scalar_constant
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT8, UINT8
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.pipeline.ops.epilogues import Activation, Codes, Epilogue

BYTES = (INT8, UINT8)

_MOST_DEPTH = 2**31 // 255**2  # No sum of so many products overflows.


def is_scalar(value: Value) -> bool:
    return dims.product(value.shape) == 1


def scaled_axis(dequantize: Node) -> int | None:
    """Return the axis that a DequantizeLinear has its scales along, or None if it has one."""
    axis: int = dequantize.attributes.get("axis", 1)
    return None if dequantize.input(1).shape in ((), (1,)) else axis % dequantize.output.rank


def refuse_integer_product(dequantize: Node, depth: Dim) -> Refuse | None:
    """Say why a product cannot take the codes behind its dequantized input, if it cannot."""
    codes, scale = dequantize.input(0), dequantize.input(1)
    if codes.dtype not in BYTES or scale.dtype is not FLOAT32 or not is_scalar(scale):
        return Refuse("its input is not 8 bits with one float32 scale")
    return refuse_overflow(depth)


def refuse_overflow(depth: Dim) -> Refuse | None:
    return None if dims.proves(_MOST_DEPTH - depth) else Refuse("its sums could overflow 32 bits")


@dataclass(frozen=True)
class Requantization:
    """A QuantizeLinear that a kernel does in place of an epilogue, once its result is scaled."""

    node: Node
    factor: float
    codes: Codes


def match_requantization(tail: Tail) -> Requantization | None:
    """Find the QuantizeLinear after an epilogue that is no more than a clamp."""
    node, bounds = only_reader(tail.output, "QuantizeLinear"), _as_clamp(tail.epilogue)
    if node is None or bounds is None or tail.residual or node.output.dtype not in BYTES:
        return None
    if node.attributes.get("precision"):
        return None
    given = node.optional_input(2)
    scale, zero = scalar_constant(node.input(1)), scalar_constant(given) if given else 0
    if scale is None or zero is None or not 1e-20 < scale < 1e20:
        return None
    if is_round(scale) and not is_power_of_two(scale):
        return None  # Results fall on ties, which the rounded reciprocal would break at random.
    codes = Codes.of(node.output.dtype is INT8, int(zero))
    with np.errstate(over="ignore"):
        rounded = np.rint(np.array(bounds, np.float32) / np.float32(scale))
    least, most = map(int, rounded.clip(codes.least, codes.most))
    return Requantization(node, 1 / scale, replace(codes, least=least, most=most))


def _as_clamp(epilogue: Epilogue) -> tuple[float, float] | None:
    bounds = {
        Activation.IDENTITY: (-math.inf, math.inf),
        Activation.RELU: (0, math.inf),
        Activation.CLIP: (epilogue.alpha, epilogue.beta),
    }
    return None if epilogue.scale else bounds.get(epilogue.activation)
