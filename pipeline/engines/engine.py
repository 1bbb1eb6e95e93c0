"""What the placement, fusion and build stages ask of an engine, in that order."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.codegen.ir.trace import Guard
from graphkiln.pipeline.codegen.render.frame import Frame
from graphkiln.pipeline.codegen.schedule.tasks import LoopTask, Task
from graphkiln.pipeline.engines.loop_chains import LOOP_CHAINS, group_loop_chains
from graphkiln.pipeline.engines.pins import barred
from graphkiln.pipeline.engines.rule import Rule
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.inference.framework import Inferrer
from graphkiln.pipeline.ops.lower import lower_node
from graphkiln.pipeline.ops.registry import Subgraph
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.description import Fusion
from graphkiln.store import Store


class Framework(Inferrer, Protocol):
    """What runs the nodes that are not compiled, as the compiler sees it."""

    name: str  # As a .kiln file gives it to the runtime.

    def refuse(self, node: Node) -> str | None:
        """Return the reason why the framework cannot run a node."""

    def stands_alone(self, node: Node) -> bool:
        """Tell whether a node must be a function of its own."""

    def marks(self, function: Graph) -> dict[str, bool | tuple[str, ...]]:
        """Return the fields of a cluster's `FrameworkFunction` that only the framework knows."""

    def serialise(self, function: Graph) -> bytes:
        """Write a cluster as the runtime will hand it to the framework, alike each time."""


class Lowerer(Protocol):
    def present(self, value: Value) -> Tensor: ...

    def subgraph(self, graph: Graph, owner: Node) -> Subgraph: ...


class Work(NamedTuple):
    """A task as a C statement, with the kernel and the flops that the file lists for it."""

    statement: str
    kernel: str
    flops: int = 0


@dataclass(eq=False)
class Engine(ABC):
    """Each stage makes its own, which serves all the gears of one model."""

    name: ClassVar[str]
    rules: ClassVar[Sequence[Rule]] = ()  # In the order in which they are applied.
    grouping: ClassVar[str] = LOOP_CHAINS  # What the option `fusions` calls its `group`.
    is_general: ClassVar[bool] = True  # If not, its refusals explain only a pin's failure.
    compiles_subgraphs: ClassVar[bool] = False  # Their nodes are then placed one by one.
    uses_streams: ClassVar[bool] = False

    framework: Framework  # That of the model's source.
    options: Options
    store: Store

    def refuse(self, node: Node) -> str | None:
        """Return the reason why the options, or else its own limits, keep a node from it."""
        return barred(self.name, node, self.options) or self.limitation(node)

    @abstractmethod
    def limitation(self, node: Node) -> str | None: ...

    def attract(self, graph: Graph) -> None:  # noqa: B027
        """Once every node has an engine, take over those that this one serves better."""

    def is_on(self, fusion: str) -> bool:
        return self.options.fusions.get(fusion, self.options.fusions.get("all", True))

    def group(self, graph: Graph) -> list[Fusion]:
        """After its rules, join those of its nodes in one linked graph that run as one.

        Return the record of what it joined, but for loop chains, which `Node.group` shows.
        """
        if self.is_on(self.grouping):
            group_loop_chains(graph, self.name)
        return []

    def lower(self, node: Node, lowerer: Lowerer) -> Sequence[Tensor | None]:
        """Add a node's steps to the current trace, and return its results."""
        for check in node.checks:  # A fused node also has those of the nodes that it replaced.
            Guard(check)
        inputs = [lowerer.present(value) if value else None for value in node.inputs]
        return lower_node(node, inputs, lambda graph: lowerer.subgraph(graph, node))

    def keeps(self, task: Task) -> bool:
        """Tell whether it runs a task that starts with its node, and may hold other engines'."""
        return True

    @abstractmethod
    def write(self, task: Task, frame: Frame) -> Work: ...


def loop_label(task: LoopTask) -> str:
    ops = dict.fromkeys(node.op for node in task.nodes if node.sources)
    return f"loop({', '.join(ops) or 'copy'})"
