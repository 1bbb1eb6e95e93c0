"""Sees through sequences and optionals whose length is known, so that their readers run natively.

Exporters use them for `unbind`, `chunk` and `stack`. Only readers are rewritten: the node that
makes a sequence stays, and is pruned unless something else still needs it.
"""

import itertools
from typing import Any

import numpy as np

from graphkiln.pipeline.graph.dtypes import INT64
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.pipeline.graph.weights import Weight

_MAX_PARTS = 1024  # Each becomes a node.


class Sequences:
    """Is shown one graph's nodes in order, each once its inputs have their shapes."""

    def __init__(self) -> None:
        self._items: dict[Value, list[Value]] = {}
        self._optionals: dict[Value, Value | None] = {}

    def rewrite(self, node: Node) -> list[Node] | None:
        """Return the nodes that take this one's place, if any do."""
        if node.domain or len(node.outputs) != 1 or not node.results:
            return None
        first = node.optional_input(0)
        if node.op in ("SequenceEmpty", "SequenceConstruct"):
            self._items[node.output] = node.reads
        elif node.op == "Optional":
            self._optionals[node.output] = first
        elif node.op == "SplitToSequence":
            return _split(node)
        elif first in self._optionals:
            if node.op == "Identity":
                self._optionals[node.output] = self._optionals[first]
            return _read_optional(node, self._optionals[first])
        elif first in self._items:
            if (changed := _changed(node, self._items[first])) is not None:
                self._items[node.output] = changed
            return _read(node, self._items[first]) or _read_optional(node, first)
        return None


def _read_optional(node: Node, element: Value | None) -> list[Node] | None:
    """From opset 18, a plain sequence counts as an optional that holds it."""
    new = _Replacement(node)
    if node.op == "OptionalHasElement":
        return new.ending_in("Identity", new.constant(element is not None))
    if node.op == "OptionalGetElement" and element:
        return new.ending_in("Identity", element)
    return None


def _changed(node: Node, items: list[Value]) -> list[Value] | None:
    count = len(items)
    if node.op == "Identity":
        return items
    if node.op == "SequenceInsert" and (item := node.optional_input(1)):
        at = _integer(node.optional_input(2), default=count)
        if at is not None and -count <= at <= count:
            return [*items[:at], item, *items[at:]]
    if node.op == "SequenceErase":
        at = _integer(node.optional_input(1), default=-1)
        if at is not None and -count <= at < count:
            return [*items[:at], *items[at:][1:]]
    return None


def _read(node: Node, items: list[Value]) -> list[Node] | None:
    new = _Replacement(node)
    match node.op:
        case "SequenceLength":
            return new.ending_in("Identity", new.constant(len(items)))
        case "SequenceAt":
            at = _integer(node.optional_input(1))
            if at is not None and -len(items) <= at < len(items):
                return new.ending_in("Identity", items[at])
        case "ConcatFromSequence" if items and "axis" in node.attributes:
            axis = node.attributes["axis"]
            if node.attributes.get("new_axis"):
                items = [new.unsqueeze(item, axis) for item in items]
            return new.ending_in("Concat", *items, axis=axis)
    return None


def _split(node: Node) -> list[Node] | None:
    x, split = node.optional_input(0), node.optional_input(1)
    axis = node.attributes.get("axis", 0)
    if x is None or not isinstance(axis, int) or not -x.rank <= axis < x.rank:
        return None
    new = _Replacement(node)
    if split and split.rank == 1:
        (count,) = split.shape
        if not isinstance(count, int) or not 0 < count <= _MAX_PARTS or node.version < 13:
            return None
        sizes = new.add("Cast", split, to=INT64.code)[0]
        return new.ending_in(
            "SequenceConstruct", *new.add("Split", x, sizes, count=count, axis=axis)
        )
    size, length = x.shape[axis], _integer(split, default=1)
    if not isinstance(size, int) or length is None or not 0 < size <= length * _MAX_PARTS:
        return None
    parts = []
    for start in range(0, size, length):
        if split or node.attributes.get("keepdims", 1):
            bounds = [new.constant([n]) for n in (start, min(start + length, size), axis)]
            parts += new.add("Slice", x, *bounds)
        else:
            parts += new.add("Gather", x, new.constant(start), axis=axis)
    return new.ending_in("SequenceConstruct", *parts)


def _integer(value: Value | None, default: int | None = None) -> int | None:
    if value is None:
        return default
    weight = value.constant
    return int(weight.array().item()) if weight and weight.size == 1 else None


class _Replacement:
    """Collects the nodes that stand for one node, in its opset."""

    def __init__(self, node: Node) -> None:
        self._old = node
        self._nodes: list[Node] = []
        self._names = (f"{node.name}~{number}" for number in itertools.count(1))

    def constant(self, elements: int | list[int]) -> Value:
        return Value.holding(next(self._names), Weight.of(np.array(elements)))

    def add(self, op: str, *inputs: Value, count: int = 1, **attributes: Any) -> list[Value]:
        old, results = self._old, [Value(next(self._names)) for _ in range(count)]
        name, version = next(self._names), old.version
        node = Node(op, [*inputs], [*results], attributes, name, "", version, old.sources)
        self._nodes.append(node)
        return results

    def unsqueeze(self, x: Value, axis: int) -> Value:
        if self._old.version < 13:
            return self.add("Unsqueeze", x, axes=[axis])[0]
        return self.add("Unsqueeze", x, self.constant([axis]))[0]

    def ending_in(self, op: str, *inputs: Value, **attributes: Any) -> list[Node]:
        self.add(op, *inputs, **attributes)
        self._nodes[-1].outputs = self._old.outputs
        return self._nodes
