"""The frameworks that run whatever is not compiled, as the compiler sees them."""

from typing import Protocol

from graphkiln.pipeline.graph.model import Graph, Node
from graphkiln.pipeline.inference.framework import Inferrer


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
