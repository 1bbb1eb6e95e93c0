"""What the options `pin`, `exclude_engines` and `fallback` say of a node's engine."""

from graphkiln.pipeline.graph.model import Node
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.description import FRAMEWORK, HOST, NATIVE


def pin_of(node: Node, options: Options) -> str | None:
    return next((options.pin[name] for name in node.sources if name in options.pin), None)


def barred(engine: str, node: Node, options: Options) -> str | None:
    """Return the reason why the options keep a node from an engine."""
    if pin := pin_of(node, options):
        return None if pin == engine else f"the node is pinned to the {pin} engine"
    if engine in options.exclude_engines:
        return "the engine is excluded"
    return "fallback is off" if engine == FRAMEWORK and not options.fallback else None


def left_to_framework(node: Node, options: Options) -> str | None:
    """Return the reason why the options do not let a node be compiled."""
    return None if pin_of(node, options) == HOST else barred(NATIVE, node, options)
