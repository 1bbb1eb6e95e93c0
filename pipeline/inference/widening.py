"""Keeps float32 between the nodes of a float16 or bfloat16 model, as ONNX Runtime does on a CPU.

Models rely on it: the square in a written-out norm passes 65504 long before the norm's result does.
A node that computes is rewritten to take and give float32, and a Cast after it makes the narrow
value. The nodes that follow read the float32 one, so the Cast is pruned unless an output, a
subgraph or a framework needs it. Weights stay narrow, behind a Cast that kernels see through.
"""

from dataclasses import replace

from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.pipeline.inference.lowering import Lowered, try_lowering

_HALVES = (FLOAT16, BFLOAT16)
_OPSET = 13  # The first whose Cast takes bfloat16.

# ONNX Runtime rounds for these too. The first ask about the narrow value or its type, and the
# others make weights, which would take twice the room.
_STAY_NARROW = (
    *("BitCast", "IsInf", "QuantizeLinear", "RandomNormalLike", "RandomUniformLike"),
    *("DequantizeLinear", "GatherBlockQuantized"),
)


class Widening:
    """Rewrites the nodes of one graph, in the order in which they run."""

    def __init__(self) -> None:
        self._unrounded: dict[Value, Value] = {}
        self._roundings: set[Node] = set()

    def rewrite(self, node: Node) -> list[Node] | None:
        """Return the nodes that do a node's work in float32, if it should be done so."""
        if node in self._roundings:
            if node.input(0).dtype is FLOAT32:  # An attribute may have fixed a narrow type.
                self._unrounded[node.output] = node.input(0)
            return None
        halves = [value for value in node.inputs if value and value.dtype in _HALVES]
        if not halves or node.op in _STAY_NARROW or not (lowered := _lowered(node)):
            return None
        types = [result.dtype if result else None for result in lowered.outputs]
        if not node.domain and node.op in ("Cast", "CastLike"):
            return self._conversion(node, types[0])
        rounds = _computes(lowered) and any(dtype in _HALVES for dtype in types)
        if rounds or any(value in self._unrounded for value in halves):
            return self._in_float32(node, types)
        return None

    def is_rounding(self, node: Node) -> bool:
        """Tell a Cast that later nodes bypass from the model's own, which always rounds."""
        return node in self._roundings

    def note_replacement(self, old: Value, new: Value) -> None:
        if old in self._unrounded:
            self._unrounded[new] = self._unrounded[old]

    def _conversion(self, cast: Node, to: DType | None) -> list[Node] | None:
        source = cast.input(0)
        if source not in self._unrounded or source.dtype is to:
            return None
        return [replace(cast, inputs=[self._unrounded[source], *cast.inputs[1:]])]

    def _in_float32(self, node: Node, types: list[DType | None]) -> list[Node]:
        wide = replace(node, inputs=list(node.inputs), outputs=list(node.outputs))
        before, after = [], []
        for n, value in enumerate(node.inputs):
            if value in self._unrounded:
                wide.inputs[n] = self._unrounded[value]
            elif value and value.dtype in _HALVES:
                wide.inputs[n] = operand = Value(f"{node.name}~operand{n}")
                before.append(_cast(node, value, operand, FLOAT32))
        for n, (value, dtype) in enumerate(zip(node.outputs, types, strict=True)):
            if value and dtype in _HALVES:
                # The source's name goes with the value that is never pruned.
                wide.outputs[n] = result = Value(value.name)
                value.name += "~rounded"
                after.append(_cast(node, result, value, dtype))
        self._roundings.update(after)
        return [*before, wide, *after]


def _lowered(node: Node) -> Lowered | None:
    """Lower a node in its own types. Values cross into a subgraph or a framework rounded."""
    if node.subgraphs or node.unsupported:
        return None
    try:
        lowered = try_lowering(node, lambda graph: None)
    except Invalid:  # The sweep reports it.
        return None
    return None if isinstance(lowered, str) else lowered


def _computes(lowered: Lowered) -> bool:
    """A node that only moves elements, such as a Gather from a table, never widens them."""
    made = (step for step in lowered.steps if step not in lowered.inputs)
    return any(isinstance(step, Tensor) and step.dtype is FLOAT32 for step in made)


def _cast(beside: Node, source: Value, result: Value, to: DType) -> Node:
    # In the node's own opset it can share a function with it, if both are left to a framework.
    version = _OPSET if beside.domain else beside.version
    return Node("Cast", [source], [result], {"to": to.code}, f"{result.name}~Cast", "", version)
