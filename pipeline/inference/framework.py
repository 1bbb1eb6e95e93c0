"""What the sweep needs from the framework that a model comes from."""

from collections.abc import Callable, Mapping
from typing import Protocol

from graphkiln.pipeline.graph.model import Graph, Node, Value


class Inferrer(Protocol):
    keeps_float32: bool  # Between the nodes of a float16 model, where others round each result.

    def translate(
        self, node: Node, makers: Mapping[Value, Node], sweep: Callable[[Graph], None]
    ) -> list[Node] | None:
        """Return ONNX-level nodes to replace one of the framework's own, whose inputs are typed.

        `makers` has the nodes that precede it in its graph, and `sweep` types a subgraph.
        """

    def infer(self, node: Node) -> None:
        """Give a node's outputs their types. Sizes not known become new symbols in `node.binds`."""

    def objection(self, node: Node) -> str | None:
        """Return what is wrong with a node by the schemas that only the framework has."""
