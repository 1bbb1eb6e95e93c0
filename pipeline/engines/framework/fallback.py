"""The frameworks that run whatever is not compiled, as the compiler sees them."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Protocol

from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.errors import BuildError

_FRAMEWORKS = {
    "onnxruntime": "graphkiln.pipeline.formats.onnx.fallback:OnnxRuntime",
    "tensorflow": "graphkiln.pipeline.formats.tensorflow.fallback:TensorFlow",
}
_MAX_FUNCTION_BYTES = 2**31 - 2**20  # Protobuf's limit.


class Framework(Protocol):
    title: str
    keeps_float32: bool  # Between the nodes of a float16 model, where others round each result.

    def translate(
        self, node: Node, makers: Mapping[Value, Node], sweep: Callable[[Graph], None]
    ) -> list[Node] | None:
        """Return ONNX-level nodes to replace one of the framework's own, whose inputs are typed.

        `makers` has the nodes that precede it in its graph, and `sweep` types a subgraph.
        """

    def infer(self, node: Node) -> None:
        """Give a node's outputs their types. Sizes not known become new symbols in `node.binds`."""

    def refuse(self, node: Node) -> str | None:
        """Return the reason why the framework cannot run a node."""

    def stands_alone(self, node: Node) -> bool:
        """Tell whether a node must be a function of its own."""

    def marks(self, function: Graph) -> dict[str, bool | tuple[str, ...]]:
        """Return the fields of a cluster's `FrameworkFunction` that only the framework knows."""

    def serialise(self, function: Graph) -> bytes:
        """Write a cluster as the runtime will hand it to the framework, alike each time."""


def open_framework(name: str, options: Options) -> Framework:
    framework: Framework = resolve_name(_FRAMEWORKS[name])(options)
    return framework


def check_size(function: Graph) -> None:
    """Refuse a function whose constants would not fit in one protobuf message."""
    constants = [value.constant for value in function.outer_values() if value.constant]
    if sum(weight.nbytes for weight in constants) > _MAX_FUNCTION_BYTES:
        raise BuildError(
            f"The function that starts with {function.nodes[0].label} holds over 2 GB.",
            hint="Pin fewer nodes to it, or raise min_cluster_size so that each runs alone.",
        )
