"""The frameworks that run whatever is not compiled, as the compiler sees them."""

from pkgutil import resolve_name
from typing import Protocol

from graphkiln.pipeline.graph.model import Graph, Node
from graphkiln.pipeline.options.model import Options

_FRAMEWORKS = {"onnxruntime": "graphkiln.pipeline.frameworks.onnxruntime:OnnxRuntime"}


class Framework(Protocol):
    title: str

    def infer(self, node: Node) -> None:
        """Give a node's outputs their types. Sizes not known become new symbols in `node.binds`."""

    def refuse(self, node: Node) -> str | None:
        """Return the reason why the framework cannot run a node."""

    def stands_alone(self, node: Node) -> bool:
        """Tell whether a node must be a function of its own."""

    def serialise(self, function: Graph) -> bytes:
        """Write a cluster as the runtime will hand it to the framework, alike each time."""


def open_framework(name: str, options: Options) -> Framework:
    framework: Framework = resolve_name(_FRAMEWORKS[name])(options)
    return framework
