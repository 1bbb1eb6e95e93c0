"""Keeps Assert, CheckNumerics and EnsureShape running, although no result depends on them.

Each gets one more output: a flag, which is true once it has passed. Flags follow data and control
edges as tokens do, and leave a branch or a loop as one more result. In the end, an output of the
model waits for them all. Being plain booleans, they are compiled like any other value.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from graphkiln.pipeline.formats.tensorflow import protos
from graphkiln.pipeline.formats.tensorflow.dataflow import SWITCHES, node_of
from graphkiln.pipeline.formats.tensorflow.nodes import make_node
from graphkiln.pipeline.formats.tensorflow.protos import TYPE_NAMES, Message, attribute
from graphkiln.pipeline.formats.tensorflow.scopes import Scope
from graphkiln.pipeline.formats.tensorflow.tensors import declare
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.pipeline.graph.weights import Weight

CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2", "EnsureShape")

_LONGEST_MESSAGE = 500


def needed_edges(node: Message) -> list[str]:
    """Return a node's inputs, without those that an Assert only prints."""
    if node.op != "Assert":
        return list(node.input)
    return [*node.input[:1], *(edge for edge in node.input[1:] if edge.startswith("^"))]


def make_check(scope: Scope, name: str, node: Message) -> Node:
    """Return a node with TensorFlow's outputs and then the flag."""
    inputs = scope.values(needed_edges(node))
    if node.op == "Assert":
        message = " ".join(_constant_texts(scope, node.input[1:]))[:_LONGEST_MESSAGE]
        definition = protos.NodeDef(op=node.op, attr={"message": {"s": message.encode()}})
        return make_node(name, definition, inputs, [make_flag(name)])
    kind = TYPE_NAMES.get(attribute(node, "T", 0), "unknown")
    same = Value(f"{name}:0", declared=declare(kind))
    return make_node(name, node, inputs, [same, make_flag(name)])


def make_flag(node: str) -> Value:
    return Value(f"{node}:passed", declared=declare("bool", ()))


def passed() -> Value:
    return Value.holding("passed", Weight.of(np.array(True)))


def _constant_texts(scope: Scope, edges: Sequence[str]) -> Iterator[str]:
    """Yield the strings among these edges that are constants of the same graph or function."""
    for edge in (edge for edge in edges if not edge.startswith("^")):
        node = scope.flow.nodes.get(node_of(edge))
        if node and node.op in SWITCHES:
            node = scope.flow.nodes.get(node_of(node.input[0]))
        if node and node.op == "Const":
            for text in attribute(node, "value", protos.Tensor()).string_val:
                yield text.decode(errors="replace")
