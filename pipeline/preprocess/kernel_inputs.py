"""Finds the nodes whose shapes need not stay simple, as no kernel depends on them."""

import re

from graphkiln.pipeline.graph.model import Graph, Value

_HEAVY_OPS = re.compile("MatMul|Gemm|Conv|Einsum|Attention")


def mark_kernel_inputs(graph: Graph) -> None:
    """Set `feeds_kernel` on the nodes of the main graph."""
    feeding: set[Value] = set()
    for node in reversed(graph.nodes):
        node.feeds_kernel = not feeding.isdisjoint(node.results)
        if node.feeds_kernel or node.subgraphs or _HEAVY_OPS.search(node.op):
            feeding.update(node.reads)
