"""The frameworks that run whatever is not compiled, as the compiler sees them."""

from typing import Protocol

from graphkiln.pipeline.graph.model import Graph, Node
from graphkiln.pipeline.inference.framework import Inferrer
from graphkiln.runtime.errors import BuildError

_MAX_FUNCTION_BYTES = 2**31 - 2**20  # Protobuf's limit.


class Framework(Inferrer, Protocol):
    name: str  # As a .kiln file gives it to the runtime.

    def refuse(self, node: Node) -> str | None:
        """Return the reason why the framework cannot run a node."""

    def stands_alone(self, node: Node) -> bool:
        """Tell whether a node must be a function of its own."""

    def marks(self, function: Graph) -> dict[str, bool | tuple[str, ...]]:
        """Return the fields of a cluster's `FrameworkFunction` that only the framework knows."""

    def serialise(self, function: Graph) -> bytes:
        """Write a cluster as the runtime will hand it to the framework, alike each time."""


def check_size(function: Graph) -> None:
    """Refuse a function whose constants would not fit in one protobuf message."""
    constants = [value.constant for value in function.outer_values() if value.constant]
    if sum(weight.nbytes for weight in constants) > _MAX_FUNCTION_BYTES:
        raise BuildError(
            f"The function that starts with {function.nodes[0].label} holds over 2 GB.",
            hint="Pin fewer nodes to it, or raise min_cluster_size so that each runs alone.",
        )
