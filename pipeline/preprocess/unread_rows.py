"""Skips the rows of a model's last layers that nothing reads.

A transformer that classifies keeps one token of its last hidden state. Products with weights,
normalisations and pointwise nodes treat each token alone, so the pick moves up past them.
"""

from typing import NamedTuple

import numpy as np

from graphkiln.pipeline.graph import dims, edit
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.preprocess.building import Builder
from graphkiln.store import Store

_POINTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg", "Cast", "Clip", "Erf"),
    *("Gelu", "Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
}
_NORMALISATIONS = {"LayerNormalization", "RMSNormalization"}


class _Pick(NamedTuple):
    """Axes count from the end, as broadcasting does, so one number serves tensors of any rank."""

    axis: int
    position: int


def skip_unread_rows(graph: Graph, store: Store) -> bool:
    """Return whether anything changed. The graph must then be swept again."""
    edit.link(graph)
    changed = False
    for node in list(graph.nodes):
        if (pick := _pick_of(node)) and (region := _region(graph, node, pick.axis)):
            _narrow(graph, region, node, pick, store)
            edit.link(graph)
            changed = True
    return changed


def _constant_ints(value: Value | None) -> list[int] | None:
    return value.constant.array().ravel().tolist() if value and value.constant else None


def _pick_of(node: Node) -> _Pick | None:
    """Recognise a Gather or a Slice that takes one fixed position along one axis."""
    if node.domain or node.unsupported or node.op not in ("Gather", "Slice"):
        return None
    x, starts = node.input(0), _constant_ints(node.optional_input(1))
    if not starts:
        return None
    if node.op == "Gather":
        axis = node.attributes.get("axis", 0) % x.rank - x.rank
        return _Pick(axis, starts[0]) if len(starts) == 1 and x.shape[axis] != 1 else None
    cut = [axis for axis in range(-x.rank, 0) if x.shape[axis] != node.output.shape[axis]]
    given, steps = node.optional_input(3), node.optional_input(4)
    listed = _constant_ints(given) if given else range(len(starts))
    if len(cut) != 1 or not listed or (steps and _constant_ints(steps) != [1] * len(starts)):
        return None
    [axis] = cut
    start = starts[[each % x.rank - x.rank for each in listed].index(axis)]
    is_inside = -dims.low(x.shape[axis]) <= start  # Slice would clamp it, and Gather refuse.
    return _Pick(axis, start) if node.output.shape[axis] == 1 and is_inside else None


def _region(graph: Graph, picker: Node, axis: int) -> list[Node]:
    """Return the nodes, from the first products on, whose other rows nothing needs."""
    needless = {picker}
    waiting = [picker.input(0)]
    while waiting:
        value = waiting.pop()
        node = value.producer
        if node is None or node in needless or value.is_output or value.is_weight:
            continue
        if needless.issuperset(value.readers) and _keeps_rows_apart(node, axis):
            needless.add(node)
            waiting += _inputs_by_row(node, axis)
    needless.remove(picker)
    # What precedes the products is left where it is, and so still fuses with its producers.
    region: dict[Node, None] = {}
    for node in (n for n in graph.nodes if n in needless) if needless else ():
        makers = [value.producer for value in _inputs_by_row(node, axis)]
        if any(m and m.op in ("DequantizeLinear", "RoundRows") for m in makers):
            return []  # A pick would part an integer product from its operand's bytes.
        if node.op == "MatMul" or any(maker in region for maker in makers):
            region[node] = None
    return list(region)


def _inputs_by_row(node: Node, axis: int) -> list[Value]:
    """Return the inputs that are not broadcast along the axis."""
    operands = node.reads[:1] if node.op in ("MatMul", "ReduceMean") else node.reads
    return [x for x in operands if x.rank >= -axis and x.shape[axis] != 1]


def _keeps_rows_apart(node: Node, axis: int) -> bool:
    if node.domain or node.unsupported or len(node.results) != 1:
        return False
    rank, attributes = node.output.rank, node.attributes
    if node.op == "MatMul":
        is_apart = axis < -1 and node.input(1).is_weight and node.input(1).rank == 2
    elif node.op in _NORMALISATIONS:
        is_apart = axis < attributes.get("axis", -1) % rank - rank
    elif node.op == "ReduceMean":  # An axis that it reduces has one row, and is not asked about.
        is_apart = bool(attributes.get("keepdims", 1))
    else:
        is_apart = node.op in _POINTWISE
    # A free size may turn out to be 1, and be broadcast, unless it is the result's own.
    sizes = {x.shape[axis] for x in _inputs_by_row(node, axis)} if is_apart else set()
    return sizes == {node.output.shape[axis]}


def _narrow(graph: Graph, region: list[Node], picker: Node, pick: _Pick, store: Store) -> None:
    """Give the region one row of what enters it. That row is then the picker's first."""
    rows = {node.output: node.output for node in region}
    builder = Builder(picker.output.name, store)
    index = builder.constant("index", np.array([pick.position], np.int64))
    for node in region:
        by_row = _inputs_by_row(node, pick.axis)
        for x in by_row:
            if x not in rows:
                rows[x] = builder.add("Gather", f"row{len(rows)}", x, index, axis=pick.axis)
        # A matrix of weights may be a left operand too, and is then whole on the right.
        count = 1 if node.op == "MatMul" else len(node.inputs)
        node.inputs[:count] = [rows[x] if x in by_row else x for x in node.inputs[:count]]
    if picker.op == "Gather":
        first = np.zeros(dims.static(picker.input(1).shape) or (), np.int64)
        picker.inputs[1] = builder.constant("first", first)
    else:
        picker.op, picker.inputs = "Identity", picker.inputs[:1]
    graph.nodes[:0] = builder.nodes
    edit.sort(graph)
