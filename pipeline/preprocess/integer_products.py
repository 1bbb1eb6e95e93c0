"""Rewrites a calibrated matrix product into the nodes that fusion runs as integers."""

import numpy as np

from graphkiln.pipeline.engines.rule import data_readers, has_one_reader
from graphkiln.pipeline.graph.dtypes import FLOAT32, Array
from graphkiln.pipeline.graph.model import OWN_DOMAIN, Node, Value
from graphkiln.pipeline.ops.rounded_rows import MIXED_CHANNELS, mix
from graphkiln.pipeline.preprocess.building import Builder
from graphkiln.pipeline.preprocess.precision import Use, quantized
from graphkiln.pipeline.preprocess.ranges import Range
from graphkiln.store import Store

_ADDS_BIAS = ("Add", "BiasGelu", "FastGelu")


def with_one_scale(use: Use, known: Range, most: int, store: Store) -> list[Node]:
    """Quantize the whole input to a range that was given with nothing about its channels."""
    node, (scale, zero) = use.node, known.quantization()
    b, (codes, scales) = Builder(node.name, store), quantized(use.matrix(), axis=1, most=most)
    bias, point = node.optional_input(2), b.constant("zero", zero)
    small = b.add("QuantizeLinear", "bytes", node.input(0), b.constant("step", scale), point)
    sums = b.add("MatMulInteger", "sums", small, b.constant("matrix", codes), point)
    b.nodes[-1].sources = node.sources
    floats = b.add("Cast", "floats", sums, to=FLOAT32.code)
    factors = b.constant("factors", scales.ravel() * scale)
    scaled = b.add("Mul", "scaled" if bias else node.output, floats, factors)
    if bias:
        b.add("Add", node.output, scaled, bias)
    return b.nodes


def with_row_scales(
    use: Use, known: Range, most: int, store: Store, spared: set[Node]
) -> list[Node]:
    """Multiply what differs from the channels' means. Their own product joins the bias, exactly."""
    node, b = use.node, Builder(use.node.name, store)
    gains = _mixing_gains(use.channels)
    matrix = np.multiply(use.matrix(), (gains / known.factors)[:, None], order="C")
    mix(matrix)
    codes, scales = quantized(matrix, axis=1, most=most)
    factors, shifts = known.factors * gains, -known.means * gains
    smoothing = b.constant("factors", factors), b.constant("shifts", shifts)
    node.inputs[0] = b.add("RoundRows", "rows", node.input(0), *smoothing)
    b.nodes[-1].domain = OWN_DOMAIN
    stored = b.constant("matrix", codes), b.constant("scales", scales.ravel())
    node.inputs[1] = b.add("DequantizeLinear", "wide", *stored, axis=1)
    node.attributes.pop("transB", None)
    b.nodes.append(node)
    offsets = column_sums(known.means / known.factors, use.matrix())
    if slot := _constant_bias(node, spared):
        adder, position, bias = slot
        adder.inputs[position] = b.constant("bias", bias + offsets)
    else:
        result, node.outputs = node.output, [Value(f"{node.name}~centred")]
        b.add("Add", result, node.output, b.constant("bias", offsets))
    return b.nodes


def _mixing_gains(depth: int) -> Array:
    """Return factors with which mixing both operands leaves their product as it is.

    Their signs are Rudin and Shapiro's, which keep a shift of all channels from piling up in one.
    """
    numbers = np.arange(depth - depth % MIXED_CHANNELS)
    signs = np.where(np.bitwise_count(numbers & (numbers >> 1)) % 2, -1, 1)
    gains = np.ones(depth, np.float32)
    gains[numbers] = signs / np.sqrt(MIXED_CHANNELS)
    return gains


def column_sums(row: Array, matrix: Array) -> Array:
    """Multiply without BLAS, whose bits depend on the CPU."""
    sums: Array = (row[..., None] * matrix).sum(axis=-2, dtype=np.float64)
    return sums.astype(np.float32)


def _constant_bias(product: Node, spared: set[Node]) -> tuple[Node, int, Array] | None:
    """Find a constant that is added to the result: its node, its position there and itself."""
    if (own := product.optional_input(2)) and own.constant:
        return product, 2, own.constant.array()
    adder = data_readers(product.output)[0] if has_one_reader(product.output) else None
    if adder and adder.op in _ADDS_BIAS and not (adder.unsupported or adder in spared):
        for position, term in enumerate(adder.inputs):
            if term and term.constant:
                return adder, position, term.constant.array()
    return None
