"""Groups neighbouring nodes that lower to plain loops, so that they may share them.

Within a group, the scheduler decides which intermediate tensors are worth their memory.
"""

from graphkiln.pipeline.graph.model import Graph, Node
from graphkiln.runtime.description import Fusion

LOOP_CHAINS = "loop_chains"


def group_loop_chains(graph: Graph, engine: str) -> None:
    free = {node for node in graph.nodes if node.only_loops and node.engine == engine}
    for node in graph.nodes:
        if node in free:
            free.remove(node)
            _flood(node, free)


def list_loop_chains(graph: Graph) -> list[Fusion]:
    """Those of all engines, in the order in which they start."""
    members: dict[str, list[str]] = {}
    for node in graph.nodes:
        if node.group is not None:
            members.setdefault(node.group, []).extend(node.sources)
    return [Fusion(LOOP_CHAINS, tuple(sources)) for sources in members.values() if sources[1:]]


def _flood(start: Node, free: set[Node]) -> None:
    stack = [start]
    while stack:
        node = stack.pop()
        node.group = start.name
        makers = (value.producer for value in node.reads)
        for other in (*makers, *(reader for value in node.results for reader in value.readers)):
            if other in free:
                free.remove(other)
                stack.append(other)
