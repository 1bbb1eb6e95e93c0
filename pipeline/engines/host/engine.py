"""The host engine: scalar arithmetic on a few numbers, which the driver does on its own thread."""

from collections.abc import Sequence

from graphkiln.pipeline.codegen.render.frame import Frame
from graphkiln.pipeline.codegen.render.loops import render_loop
from graphkiln.pipeline.codegen.schedule.tasks import LoopTask, Task
from graphkiln.pipeline.engines.engine import Engine, Work, loop_label
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.randomness import RANDOM_OPS
from graphkiln.runtime.description import HOST, NATIVE

_MAX_ELEMENTS = 8
_BLACK_LIST = RANDOM_OPS
_WHITE_LIST = frozenset(["Shape", "Size", "Gather"])  # Their work does not grow with their input.
_ANCHORS = frozenset(["Shape", "Size"])


class HostEngine(Engine):
    name = HOST
    is_general = False

    def limitation(self, node: Node) -> str | None:
        if node.op in _BLACK_LIST or node.subgraphs:
            return f"{node.op} never runs on the host"
        # Strings, sequences, optionals, variants and resources go before a kernel is looked for.
        if opaque := next((v for v in (*node.reads, *node.results) if v.dtype is None), None):
            return f"{opaque.name!r} is not a numeric tensor"
        sized = node.results if node.op in _WHITE_LIST else [*node.reads, *node.results]
        if large := next((value for value in sized if not _is_small(value.shape)), None):
            return f"{large.name!r} may have more than {_MAX_ELEMENTS} elements"
        return self.lacks_kernel(node)

    def lacks_kernel(self, node: Node) -> str | None:
        return node.unsupported or (None if node.only_loops else "it needs a library kernel")

    def attract(self, graph: Graph) -> None:
        """Spread outwards from Shape, Size and small integer inputs."""
        small = {v for v in graph.inputs if v.dtype and v.dtype.is_integer and _is_small(v.shape)}
        self._spread(graph, set(small))
        for value in small:
            value.host_only = bool(value.readers) and all(r.engine == HOST for r in value.readers)

    def _spread(self, graph: Graph, on_host: set[Value]) -> None:
        for node in graph.nodes:
            fed = [value in on_host for value in node.reads if not value.constant]
            if (node.op in _ANCHORS or (fed and all(fed))) and self.refuse(node) is None:
                node.engine = HOST
            if node.engine == HOST:
                on_host.update(node.results)
            for inner in node.subgraphs if node.engine == NATIVE else ():
                # A loop's inputs line up with its body's; the first of those is the counter.
                pairs = zip(reversed(node.inputs), reversed(inner.inputs), strict=False)
                on_host.update(formal for actual, formal in pairs if actual in on_host)
                on_host.update(inner.inputs[:1] if node.op == "Loop" else ())
                self._spread(inner, on_host)

    def keeps(self, task: Task) -> bool:
        """It also takes the copy into which its work was inlined, unless that broadcasts it."""
        *inlined, last = (node.engine == HOST for node in task.nodes)
        if not isinstance(task, LoopTask) or not all(inlined):
            return False
        return last or _is_small([loop.extent for loop in task.loops])

    def write(self, task: Task, frame: Frame) -> Work:
        """The function is part of the driver's own unit, which clang does not vectorise."""
        assert isinstance(task, LoopTask)
        loop = render_loop(task)
        name = frame.define_loop(loop.text)
        arguments = f"{frame.addresses_of(loop.buffers)}, {frame.sizes(loop.sizes)}"
        count, work = frame.size(loop.count), frame.size(loop.work)
        statement = f"if ({count} > 0 && {work}) {name}({arguments}, 0, {count});"
        return Work(statement, loop_label(task))


def _is_small(shape: Sequence[dims.Dim]) -> bool:
    return dims.high(dims.product(shape)) <= _MAX_ELEMENTS
