"""Finds the nodes whose rounding a model could notice, however small it is."""

from graphkiln.pipeline.graph.model import Graph, Node, Value

_BOUNDS = {"GreaterOrEqual", "LessOrEqual"}  # Against an extreme, they too ask for equality.
_EXTREMES = {"MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "Max", "Min"}


def feeding_equalities(graph: Graph) -> set[Node]:
    """Return the nodes upstream of a test for equality between two computed float tensors.

    Such a test, as in `heat == maxpool(heat)`, needs equal inputs to give equal results wherever
    they lie. A node with subgraphs counts as a whole.
    """
    found: set[Node] = set()
    tested: set[Value] = set()
    for node in reversed(graph.nodes):
        whole = [node, *(inner for body in node.subgraphs for inner in body.all_nodes())]
        if not tested.isdisjoint(node.results) or any(map(_tests_equality, whole)):
            found.update(whole)
            tested.update(value for value in node.reads if _may_hold_floats(value))
    return found


def _tests_equality(node: Node) -> bool:
    if node.op != "Equal" and node.op not in _BOUNDS:
        return False
    makers = [
        value.producer.op for value in node.reads if value.producer and _may_hold_floats(value)
    ]
    return len(makers) == 2 and (node.op == "Equal" or not _EXTREMES.isdisjoint(makers))


def _may_hold_floats(value: Value) -> bool:
    return value.dtype is None or value.dtype.is_float
