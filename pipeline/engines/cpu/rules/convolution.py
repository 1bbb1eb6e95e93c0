"""Rules that grow a convolution by the nodes before and after it."""

from dataclasses import replace

import numpy as np

from graphkiln.pipeline.engines.cpu.fused.convolution import (
    Fold,
    FusedConv,
    Geometry,
    Layer,
)
from graphkiln.pipeline.engines.cpu.patterns.epilogues import is_per_channel, match_tail
from graphkiln.pipeline.engines.cpu.patterns.exactness import (
    is_large_shift,
    is_power_of_two,
    may_sum_exactly,
)
from graphkiln.pipeline.engines.cpu.patterns.quantized import (
    scaled_axis,
)
from graphkiln.pipeline.engines.rule import (
    Fuse,
    Refuse,
    data_readers,
    fusion,
    is_op,
    only_reader,
    producer,
)
from graphkiln.pipeline.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8
from graphkiln.pipeline.graph.model import Node, Value

_ROOTS = ("Conv", "ConvTranspose", FusedConv.op)
_AFFINE = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
_MOST_GAIN = 1e12  # Of the factors folded together. Weights that overflow would sum to NaN.


@fusion("Conv")
def pad_into_convolution(conv: Node) -> Fuse | Refuse | None:
    """Let a convolution do the zero padding that comes before it."""
    pad = producer(conv.input(0), "Pad")
    if pad is None or conv.output.dtype is not FLOAT32:
        return None
    if pad.attributes.get("mode", "constant") != "constant" or not _pads_with_zero(pad):
        return Refuse("the padding is not zero")
    amounts, rank = _pad_amounts(pad), conv.output.rank
    if amounts is None or min(amounts) < 0 or any(amounts[:2] + amounts[rank : rank + 2]):
        return Refuse("the padding is not a constant margin around the image")
    layer = layer_of(conv)
    geometry = layer.geometry
    if geometry.auto_pad.startswith("SAME"):
        return Refuse("the convolution's own padding depends on the padded size")
    added = amounts[2:rank] + amounts[rank + 2 :]
    own = (geometry.auto_pad != "VALID" and geometry.pads) or [0] * len(added)
    pads = [a + b for a, b in zip(added, own, strict=True)]
    layer = replace(layer, geometry=replace(geometry, pads=pads, auto_pad="NOTSET"))
    return Fuse(FusedConv(pad.input(0), layer), [pad, conv])


@fusion(*_ROOTS)
def narrow_weights_into_convolution(conv: Node) -> Fuse | Refuse | None:
    """Keep a convolution's weights in the narrow type in which the model stores them."""
    layer = layer_of(conv)
    widen = producer(layer.weights, "Cast", "DequantizeLinear")
    if widen is None or conv.output.dtype is not FLOAT32 or not widen.output.is_weight:
        return None
    stored, scales, zero = map(widen.optional_input, range(3))
    if stored is None or stored.dtype not in ((INT8,) if scales else (FLOAT16, BFLOAT16)):
        return None
    if zero and not zero.is_zero:
        return Refuse("the weights have a zero point")
    if scales and (axis := scaled_axis(widen)) is not None:
        filter_axis = 1 if layer.transposed else 0
        if axis != filter_axis or scales.shape != conv.output.shape[1:2]:
            return Refuse("the weights do not have one scale for each filter")
    if scales and scales.dtype is not FLOAT32:
        return Refuse("the scales are not float32")
    layer = replace(layer, weights=stored, scales=scales)
    return Fuse(FusedConv(conv.input(0), layer), [widen, conv])


@fusion(*_ROOTS)
def affine_into_convolution(conv: Node) -> Fuse | Refuse | None:
    """Fold BatchNormalization, scales and biases into a convolution's weights."""
    if conv.output.dtype is not FLOAT32:
        return None
    layer = layer_of(conv)
    constant = all(value.is_weight for value in (layer.weights, layer.bias) if value)
    exact = constant and may_sum_exactly(layer.weights, layer.scales)
    covers, folds, gain = [conv], [], 1.0
    while (node := only_reader(covers[-1].output, *_AFFINE)) and (
        fold := _as_fold(node, covers[-1].output)
    ):
        gain *= _gain(fold)
        if _shows_if_folded(fold, exact) or not gain < _MOST_GAIN:
            break
        covers.append(node)
        folds.append(fold)
    if not folds:
        return _refuse_shared(conv.output, "BatchNormalization")
    if not constant:
        return Refuse("the weights are not constant")
    return Fuse(FusedConv(conv.input(0), replace(layer, folds=folds)), covers)


@fusion(*_ROOTS)
def epilogue_into_convolution(conv: Node) -> Fuse | Refuse | None:
    """Let a convolution's kernel add a residual and apply an activation."""
    if conv.output.dtype is not FLOAT32:
        return None
    layer = layer_of(conv)
    # A transposed convolution's pixels are interleaved only after its kernel has run.
    tail = match_tail(conv.output, 1 - conv.output.rank, bias=False, residual=not layer.transposed)
    if not tail.covers:
        return _refuse_shared(conv.output, "Relu")
    layer = replace(layer, residual=tail.residual, epilogue=tail.epilogue)
    return Fuse(FusedConv(conv.input(0), layer), [conv, *tail.covers])


def layer_of(conv: Node) -> Layer[Value]:
    """Describe a convolution, whether or not an earlier rule has grown it."""
    if is_op(conv, FusedConv.op):
        return FusedConv[Value].of(conv).layer
    weights, bias = conv.input(1), conv.optional_input(2)
    return Layer(Geometry(**conv.attributes), weights, bias, transposed=conv.op == "ConvTranspose")


def _refuse_shared(value: Value, op: str) -> Refuse | None:
    readers = data_readers(value)
    if any(is_op(node, op) for node in readers) and (readers[1:] or value.is_output):
        return Refuse(f"the value before {op} is needed elsewhere")
    return None


def _pads_with_zero(pad: Node) -> bool:
    fill = pad.optional_input(2)
    return fill.is_zero if fill else not pad.attributes.get("value")


def _pad_amounts(pad: Node) -> list[int] | None:
    """Return the amounts before all the axes and then after them, if they are constant."""
    given = [value.constant for value in (pad.optional_input(1), pad.optional_input(3)) if value]
    if not all(given):
        return None
    lists = [weight.array().tolist() for weight in given if weight] or [pad.attributes["pads"]]
    amounts = np.zeros((2, pad.output.rank), int)
    amounts[:, lists[1] if lists[1:] else slice(None)] = np.reshape(lists[0], (2, -1))
    return [int(amount) for amount in amounts.flat]


def _as_fold(node: Node, x: Value) -> Fold[Value] | None:
    """Describe a node that scales or shifts each channel of `x` by constants."""
    terms = [value for value in node.reads if value is not x]
    weights = [value.constant for value in terms if value.constant and value.dtype is FLOAT32]
    if len(weights) != len(node.reads) - 1 or [v.shape for v in node.results] != [x.shape]:
        return None
    if node.op == "BatchNormalization":
        inference = not node.attributes.get("training_mode")
        fits = inference and all(term.shape == x.shape[1:2] for term in terms)
    else:
        fits = weights[0].size == 1 or is_per_channel(terms[0], x, 1 - x.rank)
    if not fits or (node.op not in ("Add", "Mul") and node.input(0) is not x):
        return None
    if not all(np.isfinite(weight.array()).all() for weight in weights):
        return None
    if node.op != "BatchNormalization":
        return Fold(node.op, terms[0])
    scale, shift, mean, variance = terms
    return Fold(node.op, scale, shift, mean, variance, node.attributes.get("epsilon", Fold.epsilon))


def _shows_if_folded(fold: Fold[Value], sums_are_exact: bool) -> bool:
    """Tell whether a model could notice that a node was folded into the weights or the bias."""
    if fold.op in ("Add", "Sub"):
        return is_large_shift(fold.term)
    assert fold.term.constant
    rounds = fold.op == "BatchNormalization" or not is_power_of_two(fold.term.constant.array())
    return rounds and sums_are_exact


def _gain(fold: Fold[Value]) -> float:
    """Return the most that a fold magnifies a channel by, from 1 up, or NaN."""
    if fold.op in ("Add", "Sub"):
        return 1.0
    assert fold.term.constant
    factors = fold.term.constant.array()
    with np.errstate(all="ignore"):
        if fold.variance and fold.variance.constant:
            factors = factors / np.sqrt(fold.variance.constant.array() + fold.epsilon)
        return float(abs(1 / factors if fold.op == "Div" else factors).max(initial=1))
