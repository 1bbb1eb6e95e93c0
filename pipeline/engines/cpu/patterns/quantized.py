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
from graphkiln.pipeline.ops.epilogues import NO_EPILOGUE, Activation, Codes, Epilogue
from graphkiln.pipeline.ops.integer_convolution import Rounding

BYTES = (INT8, UINT8)

_LARGEST_SCALE = 1e17  # A code times the ratio of two scales stays finite.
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


def channel_zero_point(conversion: Node, channel_axis: int) -> int | None:
    """Like `one_zero_point`, if there is one scale, or one for each channel."""
    fits = scaled_axis(conversion) in (None, conversion.output.rank + channel_axis)
    return one_zero_point(conversion) if fits else None


def one_zero_point(conversion: Node) -> int | None:
    """Return the only zero point between bytes and float32, if it and the scales are constant."""
    sides = {conversion.input(0).dtype, conversion.output.dtype}
    scales, given = conversion.input(1), conversion.optional_input(2)
    if sides - {*BYTES} != {FLOAT32} or len(sides) != 2 or scales.dtype is not FLOAT32:
        return None
    if conversion.attributes.get("precision") or conversion.attributes.get("block_size"):
        return None
    if not all(value.constant for value in (scales, given) if value):
        return None
    assert scales.constant
    steps = scales.constant.array()
    is_usual = ((steps > 1 / _LARGEST_SCALE) & (steps < _LARGEST_SCALE)).all()
    zeros = np.unique(given.constant.array()) if given and given.constant else [0]
    return int(zeros[0]) if is_usual and len(zeros) == 1 else None


def match_rounding(tail: Tail, channel_axis: int) -> tuple[Node, Rounding[Value], Epilogue] | None:
    """Find the QuantizeLinear after a tail. A clamp moves into it, and the rest is returned."""
    node = only_reader(tail.output, "QuantizeLinear")
    if node is None or (zero_point := channel_zero_point(node, channel_axis)) is None:
        return None
    scales = node.input(1)
    assert scales.constant
    steps = scales.constant.array().reshape(-1, 1)
    if is_round(steps) and not is_power_of_two(steps):
        return None  # Results fall on ties, which the rounded reciprocal would break at random.
    codes = Codes.of(node.output.dtype is INT8, zero_point)
    if bounds := _as_clamp(tail.epilogue):
        with np.errstate(over="ignore"):
            levels = np.rint(np.array(bounds, np.float32) / steps).clip(codes.least, codes.most)
        if (levels == levels[0]).all() and levels[0, 0] <= levels[0, 1]:
            codes = replace(codes, least=int(levels[0, 0]), most=int(levels[0, 1]))
            return node, Rounding(scales, codes), NO_EPILOGUE
    return node, Rounding(scales, codes), tail.epilogue


@dataclass(frozen=True)
class Requantization:
    """A QuantizeLinear that a product does in place of an epilogue, once its result is scaled."""

    node: Node
    factor: float
    codes: Codes


def match_requantization(tail: Tail) -> Requantization | None:
    """Find a QuantizeLinear with one scale, after an epilogue that is no more than a clamp."""
    if tail.residual or not (found := match_rounding(tail, -1)):
        return None
    node, rounding, rest = found
    scale = scalar_constant(rounding.scales)
    return (
        Requantization(node, 1 / scale, rounding.codes) if scale and rest == NO_EPILOGUE else None
    )


def _as_clamp(epilogue: Epilogue) -> tuple[float, float] | None:
    bounds = {
        Activation.IDENTITY: (-math.inf, math.inf),
        Activation.RELU: (0, math.inf),
        Activation.CLIP: (epilogue.alpha, epilogue.beta),
    }
    return None if epilogue.scale or epilogue.residual_is_late else bounds.get(epilogue.activation)
