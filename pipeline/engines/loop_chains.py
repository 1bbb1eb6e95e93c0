"""Groups neighbouring nodes that lower to plain loops, so that they may share them.

Within a group, the scheduler decides which intermediate tensors are worth their memory.
"""

from graphkiln.pipeline.graph.model import Graph, Node
from graphkiln.pipeline.graph.reach import reach
from graphkiln.runtime.description import Fusion

LOOP_CHAINS = "loop_chains"


def group_loop_chains(graph: Graph, engine: str) -> None:
    free = {node for node in graph.nodes if node.only_loops and node.engine == engine}

    def neighbours(node: Node) -> set[Node]:
        readers = (reader for value in node.results for reader in value.readers)
        return free.intersection([*(value.producer for value in node.reads), *readers])

    for node in graph.nodes:
        if node in free and node.group is None:
            for member in reach([node], neighbours):
                member.group = node.name


def list_loop_chains(graph: Graph) -> list[Fusion]:
    """Those of all engines, in the order in which they start."""
    members: dict[str, list[str]] = {}
    for node in graph.nodes:
        if node.group is not None:
            members.setdefault(node.group, []).extend(node.sources)
    return [Fusion(LOOP_CHAINS, tuple(sources)) for sources in members.values() if sources[1:]]
