"""The host engine: scalar arithmetic on a few numbers, which the driver does on its own thread."""

from collections.abc import Collection
from dataclasses import dataclass, field

from graphkiln.pipeline.codegen.render.frame import Frame
from graphkiln.pipeline.codegen.render.loops import render_loop
from graphkiln.pipeline.codegen.schedule.tasks import LoopTask, Task
from graphkiln.pipeline.engines.engine import Engine, Work, loop_label
from graphkiln.pipeline.engines.host.placement import (
    host_refusal,
    is_small,
    lacks_host_kernel,
    move_to_host,
)
from graphkiln.pipeline.engines.loop_chains import LOOP_CHAINS, group_loop_chains
from graphkiln.pipeline.graph.model import Graph, Node
from graphkiln.runtime.description import HOST, Fusion


@dataclass(eq=False)
class HostEngine(Engine):
    name, grouping = HOST, LOOP_CHAINS
    is_general = False

    _functions: dict[str, str] = field(default_factory=dict)  # Their names, by text.

    def limitation(self, node: Node) -> str | None:
        return host_refusal(node, lacks_host_kernel)

    def attract(self, graph: Graph, pinned: Collection[Node]) -> None:
        if self.name not in self.options.exclude_engines:
            move_to_host(graph, lacks_host_kernel, pinned)

    def group(self, graph: Graph) -> list[Fusion]:
        return group_loop_chains(graph, self.name) if self.is_on(self.grouping) else []

    def keeps(self, task: Task) -> bool:
        """It also takes the copy into which its work was inlined, unless that broadcasts it."""
        *inlined, last = (node.engine == self.name for node in task.nodes)
        if not isinstance(task, LoopTask) or not all(inlined):
            return False
        return last or is_small([loop.extent for loop in task.loops])

    def write(self, task: Task, frame: Frame) -> Work:
        assert isinstance(task, LoopTask)
        function = render_loop(task)
        name = self._functions.setdefault(function.text, f"host_{len(self._functions)}")
        arguments = f"{frame.addresses_of(function.buffers)}, {frame.sizes(function.sizes)}"
        count, work = map(frame.size, (function.count, function.work))
        statement = f"if ({count} > 0 && {work}) {name}({arguments}, 0, {count});"
        return Work(statement, loop_label(task))

    def prelude(self) -> list[str]:
        """Its functions are part of the driver's unit, which clang does not vectorise."""
        return [text.replace("NAME", name) for text, name in self._functions.items()]
