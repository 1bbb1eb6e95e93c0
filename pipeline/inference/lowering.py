"""Finds a node's output types by lowering it on stand-ins for its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphkiln.pipeline.codegen.ir import Invalid, Tensor, Unsupported
from graphkiln.pipeline.codegen.ir.calls import Bind, Opaque
from graphkiln.pipeline.codegen.ir.control import Begin
from graphkiln.pipeline.codegen.ir.knowledge import known_elements, may_be_sizes
from graphkiln.pipeline.codegen.ir.tensor import Given, Stored
from graphkiln.pipeline.codegen.ir.trace import Guard, Step, require, tracing
from graphkiln.pipeline.graph import dims, edit, limits
from graphkiln.pipeline.graph.bugs import MISTAKES, working_on
from graphkiln.pipeline.graph.dtypes import BY_CODE, INT32
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.onnx.export import type_of
from graphkiln.pipeline.graph.onnx.names import type_name
from graphkiln.pipeline.ops.lower import lower_node
from graphkiln.pipeline.ops.registry import SizesVary
from graphkiln.pipeline.ops.schemas import check_against_schema, find_schema
from graphkiln.runtime.errors import ModelError


@dataclass
class Lowered:
    inputs: list[Tensor | None]
    outputs: list[Tensor | None]
    steps: list[Step]


def try_lowering(node: Node, sweep: Callable[[Graph], None]) -> Lowered | str:
    """Lower a node, noting on it what that showed, or return the reason why it cannot be lowered.

    `sweep` infers a subgraph's shapes. Invalid is raised for a node that could never run.
    """
    if opaque := next((value for value in node.reads if value.dtype is None), None):
        return _why_opaque(opaque)
    with working_on(node):
        while True:
            try:
                return _lower(node, sweep)
            except SizesVary as more:
                node.varying = tuple(sorted({*node.varying, *more.varying}))
            except Unsupported as refusal:
                return str(refusal)
            except MISTAKES:
                # Lowerings may count on what the specification demands.
                if find_schema(node.domain, node.op, node.version):
                    check_against_schema(node)
                raise


def invalid_node(node: Node, reason: Invalid | str) -> ModelError:
    shapes = ", ".join(f"{value.dtype}{list(value.shape)}" for value in node.reads[:6])
    return ModelError(
        f"{node.label} cannot run: {reason}. Its inputs are {shapes or 'none'}.",
        hint="Check the shapes given. If they are right, the model is invalid: export it again.",
    )


def stand_in(value: Value) -> Tensor:
    return Stored(value.constant) if value.constant else Given(value, None)


def adopt_type(value: Value, tensor: Tensor) -> None:
    least = dims.product(max(dims.low(size), 0) for size in tensor.shape) * tensor.dtype.size
    limits.check_tensor(value.name, tensor.rank, dims.low(least))
    value.dtype, value.shape = tensor.dtype, tensor.shape
    value.elements = value.derived_from = None


def _lower(node: Node, sweep: Callable[[Graph], None]) -> Lowered:
    swept: dict[Graph, Graph] = {}
    with tracing(node) as trace:
        inputs = [stand_in(value) if value else None for value in node.inputs]
        outputs = lower_node(node, inputs, lambda g: _Subgraph(g, set(node.varying), sweep, swept))
        _check_int32_sizes(node, outputs)
    for name, attribute in node.attributes.items():
        if isinstance(attribute, Graph):
            node.attributes[name] = swept[attribute]
    node.checks = tuple(step.check for step in trace.steps if isinstance(step, Guard))
    node.binds = tuple(trace.binds)
    others = (step for step in trace.steps if not isinstance(step, Bind))
    node.only_loops = not any(isinstance(step, Opaque | Begin) for step in others)
    return Lowered(inputs, outputs, trace.steps)


def _check_int32_sizes(node: Node, outputs: Sequence[Tensor | None]) -> None:
    """Later nodes take arithmetic on sizes to be exact, so the run must fail where it wraps."""
    checked = {e for value in node.reads if value.dtype is INT32 for e in value.elements or ()}
    least, most = map(int, INT32.limits)
    for tensor in outputs:
        if tensor and tensor.dtype is INT32 and may_be_sizes(tensor):
            for size in known_elements(tensor) or ():
                if size is not None and size not in checked:
                    require(most - size, "a size does not fit in int32")
                    require(size - least, "a size does not fit in int32")


@dataclass
class _Subgraph:
    graph: Graph
    varying: set[tuple[int, int]]
    sweep: Callable[[Graph], None]
    swept: dict[Graph, Graph]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # Folding builds the shapes into the graph, and a loop may try again with others.
        graph = self.swept[self.graph] = edit.clone(self.graph)
        self.graph = graph
        if len(inputs) != len(graph.inputs):
            raise Invalid(f"its subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        for value, tensor in zip(graph.inputs, inputs, strict=True):
            adopt_type(value, tensor)
        try:
            self.sweep(graph)
        except ModelError as error:  # It may be a branch that these shapes never take.
            raise Unsupported(f"in its subgraph, {error.message}") from None
        if opaque := next((value for value in graph.outputs if value.dtype is None), None):
            raise Unsupported(f"in its subgraph, {_why_opaque(opaque)}")
        return [stand_in(value) for value in graph.outputs]


def _why_opaque(value: Value) -> str:
    kind = type_of(value)
    if kind.tensor_type.elem_type in BY_CODE:
        return f"the rank of {value.name!r} is not known (for an input, give its shape)"
    return f"{value.name!r} is of the type {type_name(kind)}"
