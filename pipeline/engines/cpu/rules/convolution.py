"""Rules that grow a convolution: by its padding, by what is linear after it, by an epilogue."""

from typing import Any

import numpy as np

from graphkiln.pipeline.engines.cpu.patterns.epilogues import is_per_channel, match_tail
from graphkiln.pipeline.engines.cpu.patterns.exactness import is_power_of_two, may_sum_exactly
from graphkiln.pipeline.engines.rule import (
    Fuse,
    Refuse,
    data_readers,
    fusion,
    is_large_shift,
    is_op,
    only_reader,
    producer,
)
from graphkiln.pipeline.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8
from graphkiln.pipeline.graph.model import Node, Value

_ROOTS = ("Conv", "ConvTranspose", "graphkiln.FusedConv")
_AFFINE = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
_MOST_GAIN = 1e12  # Of the factors folded together. Weights that overflow would sum to NaN.
_EPSILON = 1e-5  # BatchNormalization's default.
INPUT, WEIGHTS, BIAS, RESIDUAL, SCALES = range(5)


@fusion(root="Conv", order=10)
def pad_into_convolution(conv: Node) -> Fuse | Refuse | None:
    """Let a convolution do the zero padding that comes before it."""
    pad = producer(conv.input(INPUT), "Pad")
    if pad is None or conv.output.dtype is not FLOAT32:
        return None
    if pad.attributes.get("mode", "constant") != "constant" or not _pads_with_zero(pad):
        return Refuse("the padding is not zero")
    amounts, rank = _pad_amounts(pad), conv.output.rank
    if amounts is None or min(amounts) < 0 or any(amounts[:2] + amounts[rank : rank + 2]):
        return Refuse("the padding is not a constant margin around the image")
    auto_pad = conv.attributes.get("auto_pad", "NOTSET")
    if auto_pad.startswith("SAME"):
        return Refuse("the convolution's own padding depends on the padded size")
    added = amounts[2:rank] + amounts[rank + 2 :]
    own = (auto_pad != "VALID" and conv.attributes.get("pads")) or [0] * len(added)
    inputs, attributes = fused_form(conv)
    inputs[INPUT] = pad.input(0)
    attributes |= {"pads": [a + b for a, b in zip(added, own, strict=True)], "auto_pad": "NOTSET"}
    return Fuse("FusedConv", [pad, conv], inputs, attributes)


@fusion(root=_ROOTS, order=11)
def narrow_weights_into_convolution(conv: Node) -> Fuse | Refuse | None:
    """Keep a convolution's weights in the narrow type in which the model stores them."""
    widen = producer(conv.input(WEIGHTS), "Cast", "DequantizeLinear")
    if widen is None or conv.output.dtype is not FLOAT32 or not widen.output.is_weight:
        return None
    inputs, attributes = fused_form(conv)
    stored, scales, zero = map(widen.optional_input, range(3))
    if stored is None or stored.dtype not in ((INT8,) if scales else (FLOAT16, BFLOAT16)):
        return None
    if zero and (zero.constant is None or zero.constant.array().any()):
        return Refuse("the weights have a zero point")
    if scales and scales.rank > 0 and scales.shape != (1,):
        filter_axis, axis = attributes.get("transposed", 0), widen.attributes.get("axis", 1)
        if axis % stored.rank != filter_axis or scales.shape != conv.output.shape[1:2]:
            return Refuse("the weights do not have one scale for each filter")
    if scales and scales.dtype is not FLOAT32:
        return Refuse("the scales are not float32")
    inputs[WEIGHTS], inputs[SCALES] = stored, scales
    return Fuse("FusedConv", [widen, conv], inputs, attributes)


@fusion(root=_ROOTS, order=12)
def affine_into_convolution(conv: Node) -> Fuse | Refuse | None:
    """Fold BatchNormalization, scales and biases into a convolution's weights."""
    if conv.output.dtype is not FLOAT32:
        return None
    inputs, attributes = fused_form(conv)
    constant = all(value.is_weight for value in inputs[WEIGHTS:RESIDUAL] if value)
    exact = constant and may_sum_exactly(inputs[WEIGHTS], inputs[SCALES])
    covers, terms, gain = [conv], [], 1.0
    while (node := only_reader(covers[-1].output, *_AFFINE)) and (
        found := _affine_terms(node, covers[-1].output)
    ):
        gain *= _gain(node, found)
        if _shows_if_folded(node, found[0], exact) or not gain < _MOST_GAIN:
            break
        covers.append(node)
        terms += found
    if not terms:
        return _refuse_shared(conv.output, "BatchNormalization")
    if not constant:
        return Refuse("the weights are not constant")
    norms = [node for node in covers if node.op == "BatchNormalization"]
    attributes["folds"] = [node.op for node in covers[1:]]
    attributes["epsilons"] = [node.attributes.get("epsilon", _EPSILON) for node in norms]
    return Fuse("FusedConv", covers, [*inputs, *terms], attributes)


@fusion(root=_ROOTS, order=13)
def epilogue_into_convolution(conv: Node) -> Fuse | Refuse | None:
    """Let a convolution's kernel add a residual and apply an activation."""
    if conv.output.dtype is not FLOAT32:
        return None
    inputs, attributes = fused_form(conv)
    # A transposed convolution's pixels are interleaved only after its kernel has run.
    residual = not attributes.get("transposed")
    tail = match_tail(conv.output, 1 - conv.output.rank, bias=False, residual=residual)
    if not tail.covers:
        return _refuse_shared(conv.output, "Relu")
    inputs[RESIDUAL] = tail.residual
    attributes["epilogue"] = tail.epilogue.numbers()
    return Fuse("FusedConv", [conv, *tail.covers], inputs, attributes)


def fused_form(conv: Node) -> tuple[list[Value | None], dict[str, Any]]:
    inputs = [*conv.inputs, *[None] * (SCALES + 1 - len(conv.inputs))]
    return inputs, conv.attributes | ({"transposed": 1} if conv.op == "ConvTranspose" else {})


def _refuse_shared(value: Value, op: str) -> Refuse | None:
    readers = data_readers(value)
    if any(is_op(node, op) for node in readers) and (readers[1:] or value.is_output):
        return Refuse(f"the value before {op} is needed elsewhere")
    return None


def _pads_with_zero(pad: Node) -> bool:
    fill = pad.optional_input(2)
    if fill is None:
        return not pad.attributes.get("value")
    return fill.constant is not None and not fill.constant.array().any()


def _pad_amounts(pad: Node) -> list[int] | None:
    """Return the amounts before all the axes and then after them, if they are constant."""
    given = [value.constant for value in (pad.optional_input(1), pad.optional_input(3)) if value]
    if not all(given):
        return None
    lists = [weight.array().tolist() for weight in given if weight] or [pad.attributes["pads"]]
    amounts = np.zeros((2, pad.output.rank), int)
    amounts[:, lists[1] if lists[1:] else slice(None)] = np.reshape(lists[0], (2, -1))
    return [int(amount) for amount in amounts.flat]


def _affine_terms(node: Node, x: Value) -> list[Value]:
    """Return the other operands of a node that scales or shifts each channel of `x`."""
    terms = [value for value in node.reads if value is not x]
    weights = [value.constant for value in terms if value.constant and value.dtype is FLOAT32]
    if len(weights) != len(node.reads) - 1 or [v.shape for v in node.results] != [x.shape]:
        return []
    if node.op == "BatchNormalization":
        inference = not node.attributes.get("training_mode")
        fits = inference and all(term.shape == x.shape[1:2] for term in terms)
    else:
        fits = weights[0].size == 1 or is_per_channel(terms[0], x, 1 - x.rank)
    if not fits or (node.op not in ("Add", "Mul") and node.input(0) is not x):
        return []
    return terms if all(np.isfinite(weight.array()).all() for weight in weights) else []


def _shows_if_folded(node: Node, term: Value, sums_are_exact: bool) -> bool:
    """Tell whether a model could notice that a node was folded into the weights or the bias."""
    if node.op in ("Add", "Sub"):
        return is_large_shift(term)
    assert term.constant
    rounds = node.op == "BatchNormalization" or not is_power_of_two(term.constant.array())
    return rounds and sums_are_exact


def _gain(node: Node, terms: list[Value]) -> float:
    """Return the most that a node magnifies a channel by, from 1 up, or NaN."""
    if node.op in ("Add", "Sub"):
        return 1.0
    factors, *others = (term.constant.array() for term in terms if term.constant)
    with np.errstate(all="ignore"):
        if node.op == "BatchNormalization":
            factors = factors / np.sqrt(others[-1] + node.attributes.get("epsilon", _EPSILON))
        return float(abs(1 / factors if node.op == "Div" else factors).max(initial=1))
