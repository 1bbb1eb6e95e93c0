"""The engines, in order of cost."""

from dataclasses import dataclass
from typing import Protocol

from graphkiln.pipeline.engines.framework.fallback import Framework
from graphkiln.pipeline.engines.host.placement import host_refusal, lacks_host_kernel
from graphkiln.pipeline.graph.model import Node


class Engine(Protocol):
    name: str

    def refuse(self, node: Node) -> str | None:
        """Return the reason why this engine cannot run a node."""


class NativeEngine:
    """Library kernels and generated vector loops."""

    name = "native"

    def refuse(self, node: Node) -> str | None:
        return node.unsupported or None


@dataclass
class FrameworkEngine:
    framework: Framework
    name: str = "framework"

    def refuse(self, node: Node) -> str | None:
        return self.framework.refuse(node)


class HostEngine:
    """Scalar arithmetic on a few numbers. It is asked last; the host pass brings it its work."""

    name = "host"

    def refuse(self, node: Node) -> str | None:
        return host_refusal(node, lacks_host_kernel)


def engines_by_cost(framework: Framework) -> list[Engine]:
    return [NativeEngine(), FrameworkEngine(framework), HostEngine()]
