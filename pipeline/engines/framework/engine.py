"""The framework engine: the driver calls back into the source's framework for each cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.codegen.ir.control import RunFramework, receive
from graphkiln.pipeline.codegen.render.frame import Frame
from graphkiln.pipeline.codegen.schedule.tasks import StepTask, Task, step_of
from graphkiln.pipeline.engines.engine import Engine, Lowerer, Work
from graphkiln.pipeline.engines.framework.clusters import FRAMEWORK_CLUSTERS, cluster_nodes
from graphkiln.pipeline.graph.model import Graph, Node
from graphkiln.pipeline.graph.onnx.export import describe_port
from graphkiln.runtime.description import FRAMEWORK, FrameworkFunction, Fusion


@dataclass(eq=False)
class FrameworkEngine(Engine):
    name, grouping = FRAMEWORK, FRAMEWORK_CLUSTERS

    functions: list[FrameworkFunction] = field(default_factory=list)
    partition: bytearray = field(default_factory=bytearray)  # Each distinct function once.
    _offsets: dict[bytes, int] = field(default_factory=dict)

    def limitation(self, node: Node) -> str | None:
        return self.framework.refuse(node)

    def group(self, graph: Graph) -> list[Fusion]:
        min_size = self.options.min_cluster_size if self.is_on(self.grouping) else None
        debugged = self.options.pin if self.options.debug_clusters else ()
        return cluster_nodes(graph, self.framework, min_size, self.store, debugged)

    def lower(self, node: Node, lowerer: Lowerer) -> Sequence[Tensor | None]:
        inputs = [lowerer.present(value) if value.dtype else None for value in node.reads]
        ranks = [value.rank if value.dtype else None for value in node.results]
        step = RunFramework(len(self.functions), inputs, ranks)
        self.functions.append(self._pack(node))
        unbound = set(node.binds)
        return [
            receive(cell, value.dtype, value.shape, unbound) if cell and value.dtype else None
            for value, cell in zip(node.results, step.cells, strict=True)
        ]

    def keeps(self, task: Task) -> bool:
        return isinstance(step_of(task), RunFramework)

    def write(self, task: Task, frame: Frame) -> Work:
        assert isinstance(task, StepTask) and isinstance(task.step, RunFramework)
        step = task.step
        inputs = ["{0}"] * max(step.input_count, 1)
        for operand, place in zip(step.operands, task.operands, strict=True):
            shape = frame.sizes(operand.view.shape)
            inputs[int(operand.name)] = f"{{{frame.pointer(place)}, {shape}}}"
        cells = [cell and frame.cell(cell) for cell in step.cells]
        outputs = ", ".join(f"{{0, {cell}.shape}}" if cell else "{0}" for cell in cells)
        keep = "".join(f" {cell}.data = results[{n}].data;" for n, cell in enumerate(cells) if cell)
        statement = (
            f"{{ kiln_tensor given[] = {{{', '.join(inputs)}}}, results[] = {{{outputs}}};"
            f" KILN_TRY(f->context->services->framework(f->context, {step.function}, given,"
            f" results));{keep} }}"
        )
        return Work(statement, self.name)

    def _pack(self, node: Node) -> FrameworkFunction:
        data = node.attributes["function"].array().tobytes()
        if data not in self._offsets:
            self._offsets[data] = len(self.partition)
            self.partition += data
        inputs = tuple(describe_port(value, value.name) for value in node.reads)
        outputs = tuple(describe_port(value, value.name) for value in node.results)
        libraries = tuple(self.options.custom_op_libraries)
        place, marks = (self._offsets[data], len(data)), node.attributes["marks"]
        return FrameworkFunction(
            self.framework.name, *place, inputs, outputs, node.sources, libraries, **marks
        )
