"""What a lowered node's results are at compile time: a copy of an input, a constant, or sizes."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.codegen.ir.calls import Opaque
from graphkiln.pipeline.codegen.ir.knowledge import known_elements, may_be_sizes
from graphkiln.pipeline.codegen.ir.tensor import Assembly, Map, Reduction
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.pipeline.inference.lowering import Lowered
from graphkiln.store import Store

_ALWAYS_FOLDED_BYTES = 4096


def unchanged_input(node: Node, lowered: Lowered, result: Tensor) -> Value | None:
    """Return the input that a result merely repeats."""
    for value, tensor in zip(node.inputs, lowered.inputs, strict=True):
        if tensor is result:
            return value
        alike = tensor is not None and tensor.shape == result.shape
        if tensor and alike and isinstance(result, Map) and tensor[result.index] is result.body:
            return value
    return None


def fold(node: Node, result: Tensor, freed: int, store: Store) -> Weight | None:
    """Compute a result, unless that would take more room than the `freed` bytes of its inputs."""
    shape = dims.static(result.shape)
    if shape is None:
        return None
    from_constants = all(value.constant for value in node.reads)
    if not (from_constants or 0 in shape or may_be_sizes(result)):
        return None
    if dims.typical_size(shape) * result.dtype.size > max(freed, _ALWAYS_FOLDED_BYTES):
        return None
    array = ir.known(result)
    return None if array is None else Weight.of(array, store)


def note_knowledge(node: Node, lowered: Lowered, value: Value, result: Tensor) -> None:
    """Keep what is known of a result that is not folded."""
    if may_be_sizes(result):
        elements = known_elements(result)
        value.elements = elements if elements and any(e is not None for e in elements) else None
    origins = [v.constant.nbytes if v.constant else v.derived_from for v in node.reads]
    fixed = None not in origins and dims.static(result.shape) is not None
    if fixed and not any(_is_laborious(step) for step in lowered.steps):
        value.derived_from = sum(filter(None, origins))


def _is_laborious(step: object) -> bool:
    ordered = isinstance(step, Assembly) and any(write.ordered for write in step.writes)
    return ordered or isinstance(step, Opaque | Reduction)
