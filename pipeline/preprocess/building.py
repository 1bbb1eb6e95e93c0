"""Helps to write the nodes that replace one node."""

import numpy as np
from numpy.typing import ArrayLike

from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.store import Store

OPSET = 13  # The first with bfloat16 and with scales along an axis.


class Builder:
    """Collects nodes in the order in which they run. Values are named after a stem and a role."""

    def __init__(self, stem: str, store: Store) -> None:
        self._stem, self._store = stem, store
        self.nodes: list[Node] = []

    def constant(self, role: str, array: ArrayLike) -> Value:
        return Value.holding(f"{self._stem}~{role}", Weight.of(np.asarray(array), self._store))

    def add(self, op: str, result: str | Value, *inputs: Value, **attributes: object) -> Value:
        """Add a node that makes a given value, or a new one with this role."""
        value = Value(f"{self._stem}~{result}") if isinstance(result, str) else result
        self.nodes.append(standard_node(op, [*inputs], value, **attributes))
        return value


def standard_node(op: str, inputs: list[Value | None], result: Value, **attributes: object) -> Node:
    return Node(op, inputs, [result], attributes, f"{result.name}~{op}", "", OPSET)
