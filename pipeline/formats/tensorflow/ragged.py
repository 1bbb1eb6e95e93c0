"""Finds the tensor lists whose elements may differ in shape, and leaves them to TensorFlow.

Any other list is compiled as one tensor, by translate/lists.py.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from graphkiln.pipeline.formats.tensorflow.tensors import kind_of
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.reach import reach

_WRITERS = ("TensorListSetItem", "While")
_INDIFFERENT = ("TensorListReserve", "TensorListFromTensor", "TensorListLength")
# Which input gives the shape that TensorFlow then demands of the elements.
_ELEMENT_SHAPE = {
    "TensorListReserve": 0,
    "TensorListFromTensor": 1,
    "TensorListGetItem": 2,
    "TensorListGather": 2,
}


def leave_ragged_lists(graph: Graph) -> None:
    for users in _users_of_each_list(graph):
        is_read = any(node.op not in (*_WRITERS, *_INDIFFERENT) for node in users)
        if is_read and not any(map(_demands_one_shape, users)):
            for node in (node for node in users if node.op in _WRITERS):
                node.unsupported = (
                    node.unsupported or "it writes a list whose elements may differ in shape"
                )


def _demands_one_shape(node: Node) -> bool:
    position = _ELEMENT_SHAPE.get(node.op)
    shape = None if position is None else node.optional_input(position)
    is_whole = bool(shape and shape.constant and (shape.constant.array() >= 0).all())
    return is_whole or node.op == "TensorListStack"


def _users_of_each_list(graph: Graph) -> Iterator[list[Node]]:
    """Each write makes a new value, so one list is a connected set of values."""
    users: dict[Value, list[Node]] = defaultdict(list)
    neighbours: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.all_nodes():
        for versions in _lists_of(node):
            for value in versions:
                users[value].append(node)
                neighbours[value] += versions
    seen: set[Value] = set()
    for first in (value for value in users if value not in seen):
        seen.update(family := reach([first], neighbours.__getitem__))
        yield [node for value in family for node in users[value]]


def _lists_of(node: Node) -> Iterator[Sequence[Value]]:
    """Yield, for each list that a node touches, the values that stand for it there."""
    if node.op == "While":
        condition, body = node.subgraphs
        places = node.inputs, node.outputs, condition.inputs, body.inputs, body.outputs
        for versions in zip(*places, strict=False):
            if kind_of(versions[-2]) == "variant":
                yield [value for value in versions if value]
    elif node.op == "TensorListSetItem":
        yield [node.input(0), *node.results]
    elif node.op in ("TensorListReserve", "TensorListFromTensor"):
        yield node.results
    elif node.op.startswith("TensorList") and node.inputs:
        yield [node.input(0)]
    else:  # A list that leaves a branch is read somewhere else.
        yield from ([value] for graph in node.subgraphs for value in graph.outputs)
