"""Groups neighbouring nodes that lower to plain loops, so that they may share them.

Within a group, the scheduler decides which intermediate tensors are worth their memory.
"""

from graphkiln.pipeline.graph.model import Graph, Node
from graphkiln.runtime.description import Fusion

LOOP_CHAINS = "loop_chains"


def group_loop_chains(graph: Graph, engine: str) -> list[Fusion]:
    nodes = [node for node in graph.nodes if node.only_loops and node.engine == engine]
    free = set(nodes)
    members: dict[str | None, list[str]] = {}
    for node in nodes:
        if node in free:
            free.remove(node)
            _flood(node, free)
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
