"""Lowers a whole graph to the loop IR."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.codegen.ir.calls import Input, Output
from graphkiln.pipeline.codegen.ir.tensor import Given, Stored
from graphkiln.pipeline.codegen.ir.trace import Step, tracing
from graphkiln.pipeline.engines.cpu.choice import Solver
from graphkiln.pipeline.engines.cpu.chooser import Chooser
from graphkiln.pipeline.engines.cpu.engine import NativeEngine
from graphkiln.pipeline.engines.table import Engines
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.bugs import working_on
from graphkiln.pipeline.graph.model import Graph, Node, Value


def lower_graph(graph: Graph, engines: Engines, chooser: Chooser) -> list[Step]:
    """Return a graph's steps in order."""
    native = engines[NativeEngine]
    lowerer = _Lowerer(engines, native.solvers(graph, chooser))
    boundary = Node("Boundary", [], [], name="(inputs and outputs)", engine=native.name)
    with tracing(boundary) as trace:
        for number, value in enumerate(graph.inputs):
            if value.dtype is not None:
                lowerer.tensors[value] = Input(number, value.dtype, value.shape)
        lowerer.lower(graph)
        for number, value in enumerate(graph.outputs):
            if value.dtype is not None:
                Output(number, lowerer.present(value))
    return sorted([*lowerer.steps, *trace.steps], key=lambda step: step.serial)


@dataclass
class _Lowerer:
    engines: Engines
    solver_of: Callable[[Node], Solver]
    tensors: dict[Value, Tensor] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)

    def lower(self, graph: Graph) -> None:
        for node in graph.nodes:
            with working_on(node), tracing(node, self.solver_of(node)) as trace:
                results = self.engines.of(node).lower(node, self)
            self.steps += trace.steps
            for value, tensor in zip(node.outputs, results, strict=True):
                if value is not None and tensor is not None:
                    self.tensors[value] = tensor

    def present(self, value: Value) -> Tensor:
        """Return a value as shape inference showed it to the lowerings, but with its source."""
        if value.constant is not None:
            if value not in self.tensors:
                self.tensors[value] = Stored(value.constant)
            return self.tensors[value]
        assert value.dtype is not None
        known = [element for element in value.elements or () if element is not None]
        if known and len(known) == dims.product(value.shape):
            return Given(value, ir.reshape(ir.from_dims(known, value.dtype), value.shape))
        return Given(value, self.tensors[value])

    def subgraph(self, graph: Graph, owner: Node) -> "_Subgraph":
        return _Subgraph(self, graph, set(owner.varying))


@dataclass
class _Subgraph:
    lowerer: _Lowerer
    graph: Graph
    varying: set[tuple[int, int]]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.lowerer.tensors.update(zip(self.graph.inputs, inputs, strict=True))
        self.lowerer.lower(self.graph)
        return [self.lowerer.present(value) for value in self.graph.outputs]
