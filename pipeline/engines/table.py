"""The table of engines."""

from collections.abc import Iterator
from typing import TypeVar, cast

from graphkiln.pipeline.codegen.schedule.tasks import Task
from graphkiln.pipeline.engines.cpu.engine import NativeEngine
from graphkiln.pipeline.engines.engine import Engine, Framework
from graphkiln.pipeline.engines.framework.engine import FrameworkEngine
from graphkiln.pipeline.engines.host.engine import HostEngine
from graphkiln.pipeline.graph.model import Graph, Node
from graphkiln.pipeline.request.options import Options
from graphkiln.store import Store

ENGINES: tuple[type[Engine], ...] = (NativeEngine, FrameworkEngine, HostEngine)
"""In order of cost. The host is asked last, and attracts most of its work afterwards."""

_GROUPINGS = dict.fromkeys(kind.grouping for kind in ENGINES)
FUSION_NAMES = (*_GROUPINGS, *(rule.name for kind in ENGINES for rule in kind.rules))
"""All that the option `fusions` can switch."""

E = TypeVar("E", bound=Engine)


class Engines:
    def __init__(self, framework: Framework, options: Options, store: Store) -> None:
        self._named = {kind.name: kind(framework, options, store) for kind in ENGINES}

    def __iter__(self) -> Iterator[Engine]:
        return iter(self._named.values())

    def __getitem__(self, kind: type[E]) -> E:
        return cast(E, self._named[kind.name])

    def of(self, node: Node) -> Engine:
        return self._named[node.engine]

    def of_task(self, task: Task) -> Engine:
        """The native engine takes the copies and the mixtures of nodes that others leave."""
        engine = self.of(task.nodes[0])
        return engine if engine.keeps(task) else self[NativeEngine]

    def compiled_subgraphs(self, node: Node) -> list[Graph]:
        return node.subgraphs if node.engine and self.of(node).compiles_subgraphs else []

    def compiled_graphs(self, graph: Graph) -> Iterator[Graph]:
        yield graph
        for node in graph.nodes:
            for inner in self.compiled_subgraphs(node):
                yield from self.compiled_graphs(inner)
