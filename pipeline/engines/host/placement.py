"""The host pass: moves arithmetic on shapes from the native engine to the driver."""

from collections.abc import Callable, Collection, Sequence

from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.randomness import RANDOM_OPS
from graphkiln.runtime.description import HOST, NATIVE

MAX_ELEMENTS = 8
BLACK_LIST = RANDOM_OPS
WHITE_LIST = frozenset(["Shape", "Size", "Gather"])  # Their work does not grow with their input.
_ANCHORS = frozenset(["Shape", "Size"])

KernelTable = Callable[[Node], str | None]
"""Gives the reason why the host has no kernel for a node."""


def lacks_host_kernel(node: Node) -> str | None:
    return node.unsupported or (None if node.only_loops else "it needs a library kernel")


def host_refusal(node: Node, kernels: KernelTable | None) -> str | None:
    if node.op in BLACK_LIST or node.subgraphs:
        return f"{node.op} never runs on the host"
    # Strings, sequences, optionals, variants and resources are ruled out before the table is asked.
    if opaque := next((v for v in (*node.reads, *node.results) if v.dtype is None), None):
        return f"{opaque.name!r} is not a numeric tensor"
    sized = node.results if node.op in WHITE_LIST else [*node.reads, *node.results]
    if large := next((value for value in sized if not is_small(value.shape)), None):
        return f"{large.name!r} may have more than {MAX_ELEMENTS} elements"
    return kernels(node) if kernels else None


def move_to_host(graph: Graph, kernels: KernelTable | None, pinned: Collection[Node] = ()) -> None:
    """Spread outwards from Shape, Size and small integer inputs. The graph must be linked."""
    small = {v for v in graph.inputs if v.dtype and v.dtype.is_integer and is_small(v.shape)}
    _spread(graph, set(small), kernels, pinned)
    for value in small:
        value.host_only = bool(value.readers) and all(r.engine == HOST for r in value.readers)


def _spread(
    graph: Graph, on_host: set[Value], kernels: KernelTable | None, pinned: Collection[Node]
) -> None:
    for node in graph.nodes:
        fed = [value in on_host for value in node.reads if not value.constant]
        near = node.op in _ANCHORS or (bool(fed) and all(fed))
        if near and node not in pinned and host_refusal(node, kernels) is None:
            node.engine = HOST
        if node.engine == HOST:
            on_host.update(node.results)
        for inner in node.subgraphs if node.engine == NATIVE else ():
            # A loop's inputs line up with its body's; the first of those is the counter.
            pairs = zip(reversed(node.inputs), reversed(inner.inputs), strict=False)
            on_host.update(formal for actual, formal in pairs if actual in on_host)
            on_host.update(inner.inputs[:1] if node.op == "Loop" else ())
            _spread(inner, on_host, kernels, pinned)


def is_small(shape: Sequence[Dim]) -> bool:
    return dims.high(dims.product(shape)) <= MAX_ELEMENTS
