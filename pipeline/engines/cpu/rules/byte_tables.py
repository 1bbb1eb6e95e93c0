"""Rules for work on bytes between the products and convolutions."""

from graphkiln.pipeline.engines.cpu.fused.plain import ByteTable
from graphkiln.pipeline.engines.cpu.patterns.byte_functions import FROM_BYTES, match_byte_function
from graphkiln.pipeline.engines.rule import Fuse, fusion
from graphkiln.pipeline.graph.model import Node


@fusion(*FROM_BYTES)
def byte_table(first: Node) -> Fuse | None:
    """Replace a quantized activation function, however it is spelled, by a table."""
    function = match_byte_function(first.input(0))
    if not (function and function.is_costly and function.result.dtype):
        return None
    return Fuse(ByteTable(function.source, function.table(), function.result.dtype), function.nodes)
