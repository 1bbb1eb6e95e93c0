"""Lowers a whole graph to the loop IR."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.codegen.ir.calls import Input, Output
from graphkiln.pipeline.codegen.ir.control import RunFramework, receive
from graphkiln.pipeline.codegen.ir.tensor import Given, Stored
from graphkiln.pipeline.codegen.ir.trace import Guard, Step, tracing
from graphkiln.pipeline.engines.cpu import rules  # noqa: F401  # Registers the fused operators.
from graphkiln.pipeline.engines.cpu.choice import Solver
from graphkiln.pipeline.engines.cpu.equalities import feeding_equalities
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.bugs import working_on
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.ops.lower import lower_node


def lower_graph(graph: Graph, solver: Solver, functions: list[Node]) -> list[Step]:
    """Return a graph's steps in order. Its framework functions are added to `functions`."""
    lowerer = _Lowerer(solver, feeding_equalities(graph), functions)
    boundary = Node("Boundary", [], [], name="(inputs and outputs)", engine="native")
    with tracing(boundary) as trace:
        for number, value in enumerate(graph.inputs):
            if value.dtype is not None:
                lowerer.tensors[value] = Input(number, value.dtype, value.shape)
        lowerer.lower(graph)
        for number, value in enumerate(graph.outputs):
            if value.dtype is not None:
                Output(number, lowerer.present(value))
    return sorted([*lowerer.steps, *trace.steps], key=lambda step: step.serial)


class _Lowerer:
    def __init__(self, solver: Solver, plain: set[Node], functions: list[Node]) -> None:
        self.tensors: dict[Value, Tensor] = {}
        self.steps: list[Step] = []
        self._solver = solver
        self._plain = plain  # The nodes that keep to plain arithmetic.
        self._functions = functions

    def lower(self, graph: Graph) -> None:
        for node in graph.nodes:
            lower = self._framework if node.engine == "framework" else self._native
            solver = self._solver.with_plain_arithmetic() if node in self._plain else self._solver
            with working_on(node), tracing(node, solver) as trace:
                results = lower(node)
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

    def _native(self, node: Node) -> Sequence[Tensor | None]:
        for check in node.checks:  # A fused node also has those of the nodes that it replaced.
            Guard(check)
        inputs = [self.present(value) if value else None for value in node.inputs]
        return lower_node(node, inputs, lambda graph: _Subgraph(self, graph, set(node.varying)))

    def _framework(self, node: Node) -> Sequence[Tensor | None]:
        inputs = [self.present(value) if value.dtype else None for value in node.reads]
        ranks = [value.rank if value.dtype else None for value in node.results]
        step = RunFramework(len(self._functions), inputs, ranks)
        self._functions.append(node)
        unbound = set(node.binds)
        return [
            receive(cell, value.dtype, value.shape, unbound) if cell and value.dtype else None
            for value, cell in zip(node.results, step.cells, strict=True)
        ]


@dataclass
class _Subgraph:
    lowerer: _Lowerer
    graph: Graph
    varying: set[tuple[int, int]]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.lowerer.tensors.update(zip(self.graph.inputs, inputs, strict=True))
        self.lowerer.lower(self.graph)
        return [self.lowerer.present(value) for value in self.graph.outputs]
