"""Rewrites calibrated convolutions into nodes that fusion runs as integers, with bytes between.

An image is quantized once, as early as gives the same codes, so that the kernel that makes it can
write bytes. Convolutions read it through one DequantizeLinear, and other nodes through another.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from graphkiln.pipeline.engines.cpu.patterns.epilogues import is_per_channel
from graphkiln.pipeline.engines.rule import data_readers
from graphkiln.pipeline.graph import dims, edit
from graphkiln.pipeline.graph.dtypes import FLOAT32, Array
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.preprocess.building import Builder
from graphkiln.pipeline.preprocess.integer_products import column_sums
from graphkiln.pipeline.preprocess.precision import Use, quantized
from graphkiln.pipeline.preprocess.ranges import Range
from graphkiln.store import Store

# These read an image's codes if no other node needs its floats, which then are never stored.
_FOLLOWERS = frozenset(
    ["Add", "AveragePool", "Concat", "GlobalAveragePool", "MaxPool", "Mul", "ReduceMean", "Resize"]
)


@dataclass(frozen=True)
class _Coding:
    scales: tuple[float, ...]  # One for each channel.
    zero_point: np.uint8

    @classmethod
    def of(cls, known: Range) -> "_Coding":
        scale, zero_point = known.quantization()
        return cls(tuple((scale / known.factors).tolist()), zero_point)

    def operands(self, b: Builder) -> tuple[Value, Value]:
        scales = np.array(self.scales if len(set(self.scales)) > 1 else self.scales[0], np.float32)
        zero_points = np.full(scales.shape, self.zero_point)
        return b.constant("steps", scales), b.constant("zero_points", zero_points)


def quantize_convolutions(
    graph: Graph, ranges: Mapping[Use, Range], most: int, store: Store, spared: set[Node]
) -> None:
    """Rewrite these convolutions of a linked graph. `spared` nodes are left as they are."""
    _Rewriter(graph, ranges, most, store, spared).run()


class _Rewriter:
    def __init__(
        self, graph: Graph, ranges: Mapping[Use, Range], most: int, store: Store, spared: set[Node]
    ) -> None:
        self._graph, self._ranges, self._most, self._store = graph, ranges, most, store
        self._editable = {n for n in graph.nodes if not (n.domain or n.unsupported)} - spared
        self._codings = {use.node: _Coding.of(known) for use, known in ranges.items()}
        self._codes: dict[tuple[Value, _Coding], Value] = {}
        self._before: dict[Node, list[Node]] = {}
        self._folded: set[Node] = set()
        self._images = {conv.input(0): coding for conv, coding in self._codings.items()}
        self._floats = set(graph.inputs)  # What is stored in floats, whoever reads it.
        for node in graph.nodes:
            follows = any(x in self._floats and x not in self._images for x in node.reads)
            if node not in self._codings and (follows or node.arithmetic is not None):
                self._floats.update(node.results)

    def run(self) -> None:
        for use, known in self._ranges.items():
            self._rewrite(use, known)
        self._redirect_other_readers()
        nodes = (node for node in self._graph.nodes if node not in self._folded)
        self._graph.nodes = [new for node in nodes for new in (*self._before.get(node, ()), node)]
        edit.sort(self._graph)

    def _builder(self, node: Node, role: str) -> Builder:
        """Return a builder whose nodes go before this one."""
        b = Builder(f"{node.name}~{role}", self._store)
        b.nodes = self._before.setdefault(node, [])
        return b

    def _rewrite(self, use: Use, known: Range) -> None:
        conv, b = use.node, self._builder(use.node, "int8")
        gain, bias = self._fold_affine(conv, filters=use.stored.shape[0])
        filters = use.by_channel() / known.factors.reshape(use.groups, 1, -1, 1)
        filters *= gain.reshape(use.groups, -1, 1, 1)
        codes, scales, errors = _round_filters(filters, 127 if use.is_depthwise else self._most)
        # Rounded weights shift a result by their errors times the inputs' means.
        bias += column_sums(known.means.reshape(use.groups, -1), errors.swapaxes(1, 2)).ravel()
        scale, zero_point = known.quantization()
        image = self._quantize(conv.input(0), self._codings[conv], conv)
        coding = b.constant("step", scale), b.constant("zero_point", zero_point)
        stored = b.constant("codes", codes.reshape(use.stored.shape))
        conv.inputs = [
            b.add("DequantizeLinear", "image", image, *coding),
            b.add("DequantizeLinear", "wide", stored, b.constant("scales", scales.ravel()), axis=0),
            b.constant("bias", bias),
        ]

    def _fold_affine(self, conv: Node, filters: int) -> tuple[Array, Array]:
        """Take over what scales and shifts the result. Return each filter's factor and bias."""
        gain = np.ones(filters, np.float32)
        own = conv.optional_input(2)
        bias = gain * (own.constant.array() if own and own.constant else 0)
        while _is_read_once(conv.output):
            [node] = conv.output.readers
            terms = _as_affine(node, conv.output) if node in self._editable else None
            if terms is None:
                break
            gain, bias = gain * terms[0], bias * terms[0] + terms[1]
            conv.outputs, conv.sources = node.outputs, (*conv.sources, *node.sources)
            self._folded.add(node)
        return gain, bias

    def _quantize(self, image: Value, coding: _Coding, reader: Node) -> Value:
        """Return an image's codes, moving the rounding up through MaxPool and Concat."""
        if (image, coding) in self._codes:
            return self._codes[image, coding]
        b = self._builder(reader, f"codes{len(self._codes)}")
        codes = self._codes[image, coding] = Value(f"{image.name}~codes{len(self._codes)}")
        waiting = [(image, coding, codes)]
        for x, wanted, result in waiting:
            alone = self._needs_only_codes(x) if x is image else _is_read_once(x)
            parts = self._parts(x, wanted) if alone else []
            if x.producer and parts:
                inputs = [Value(f"{result.name}.{n}") for n in range(len(parts))]
                b.add(x.producer.op, result, *inputs, **x.producer.attributes)
                b.nodes[-1].sources = x.producer.sources
                waiting += zip(x.producer.reads, parts, inputs, strict=True)
            else:
                b.add("QuantizeLinear", result, x, *wanted.operands(b), axis=1)
        return codes

    def _parts(self, image: Value, coding: _Coding) -> list[_Coding]:
        """Return the codings of its producer's inputs, if that can run on bytes instead."""
        node = image.producer
        if node is None or node not in self._editable or len(node.results) > 1:
            return []
        if node.op == "MaxPool":
            return [coding]
        sizes = dims.static(tuple(x.shape[1] for x in node.reads)) if node.op == "Concat" else None
        if not sizes or node.attributes["axis"] % image.rank != 1 or 0 in sizes:
            return []
        pieces = np.split(np.array(coding.scales), np.cumsum(sizes)[:-1])
        return [replace(coding, scales=tuple(piece.tolist())) for piece in pieces]

    def _needs_only_codes(self, image: Value) -> bool:
        others = [node for node in data_readers(image) if node not in self._codings]
        follow = all(node in self._editable and node.op in _FOLLOWERS for node in others)
        return follow and not image.is_output and not (others and image in self._floats)

    def _redirect_other_readers(self) -> None:
        """Let what still reads an image, other than to make its codes, read those instead."""
        images = {x: coding for x, coding in self._images.items() if self._needs_only_codes(x)}
        restored = {}
        for image, coding in images.items():
            b, codes = self._builder(data_readers(image)[0], image.name), self._codes[image, coding]
            operands = codes, *coding.operands(b)
            restored[image] = b.add("DequantizeLinear", "floats", *operands, axis=1)
        own = {self._codes[pair] for pair in images.items()}
        for node in (*self._graph.nodes, *(n for nodes in self._before.values() for n in nodes)):
            if own.isdisjoint(node.results):
                edit.replace_reads(node, restored)


def _is_read_once(x: Value) -> bool:
    return len(x.readers) == 1 and not x.is_output


def _round_filters(filters: Array, most: int) -> tuple[Array, Array, Array]:
    """Return the codes, each filter's scale, and the sum of the errors over each window.

    Neighbouring pixels are alike, so a window's errors should cancel. The taps that lie nearest to
    a tie are rounded the other way until they do, as in SQuant.
    """
    rows = filters.reshape(-1, *filters.shape[2:])
    codes, scales = quantized(rows, axis=0, most=most)
    errors = rows / scales - codes
    if rows.shape[2] > 1:
        excess = np.rint(errors.sum(axis=2, keepdims=True))
        step = np.sign(excess).astype(np.int8)
        ranks = np.argsort(-errors * step, kind="stable").argsort()
        steps = step * ((ranks < abs(excess)) & (codes * step < most))
        codes, errors = codes + steps, errors - steps
    return codes, scales, (errors * scales).sum(axis=2).reshape(filters.shape[:3])


def _as_affine(node: Node, x: Value) -> tuple[Array, Array] | None:
    """Return the factor and the shift that a node gives each channel of `x`."""
    others = [value for value in node.reads if value is not x]
    terms = [v.constant.array().ravel() for v in others if v.constant and v.dtype is FLOAT32]
    if len(terms) != len(node.reads) - 1 or [v.shape for v in node.results] != [x.shape]:
        return None
    found: tuple[Array, Array]
    if node.op == "BatchNormalization" and not node.attributes.get("training_mode"):
        if any(value.shape != x.shape[1:2] for value in others):
            return None
        scale, shift, mean, variance = terms
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + np.float32(node.attributes.get("epsilon", 1e-5)))
            found = factor, shift - mean * factor
    elif node.op in ("Add", "Mul") and (
        terms[0].size == 1 or is_per_channel(others[0], x, 1 - x.rank)
    ):
        one = np.ones(1, np.float32)
        found = (one, terms[0]) if node.op == "Add" else (terms[0], 0 * one)
    else:
        return None
    return found if all((abs(term) < 1e12).all() for term in found) else None
