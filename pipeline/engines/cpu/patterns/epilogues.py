"""Finds the nodes after a matrix product or a convolution that its kernel can take on."""

from dataclasses import dataclass, field, replace

from graphkiln.pipeline.engines.cpu.patterns.activations import match_activation
from graphkiln.pipeline.engines.cpu.patterns.exactness import is_large_shift
from graphkiln.pipeline.engines.rule import only_reader
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

_BIASED_GELUS = {"BiasGelu": Activation.GELU, "FastGelu": Activation.GELU_TANH}


@dataclass
class Tail:
    """What `kiln_epilogue` does: a bias, a residual before or after it, and an activation."""

    output: Value
    covers: list[Node] = field(default_factory=list)
    bias: Value | None = None  # Has an element for each channel, and perhaps axes of size 1.
    residual: Value | None = None  # Has as many elements as the output, in the same order.
    epilogue: Epilogue = field(default_factory=Epilogue)


def match_tail(
    value: Value, channel_axis: int, *, bias: bool = True, residual: bool = True
) -> Tail:
    """Follow a float32 result as far as an epilogue goes, which may be nowhere.

    `channel_axis` counts from the end, so it is negative. With -1, reshapes that keep the last axis
    are followed too. `bias` and `residual` say whether the kernel still has room for each.
    """
    tail = Tail(value)
    if bias and channel_axis == -1 and (gelu := _biased_gelu(value)):
        return gelu
    if bias and (found := _addition(tail, channel_axis, per_channel=True)):
        tail.bias = _advance(tail, *found)
    if residual and (found := _addition(tail, channel_axis, per_channel=False)):
        tail.residual = _advance(tail, *found)
    views, x = _reshapes_after(tail.output, channel_axis)
    if activation := match_activation(x):
        tail.covers += [*views, *activation[0]]
        tail.output, tail.epilogue = tail.covers[-1].output, activation[1]
        found = _addition(tail, channel_axis, per_channel=False)
        if residual and found and not tail.residual:
            tail.residual = _advance(tail, *found)
            tail.epilogue = replace(tail.epilogue, residual_is_late=True)
    return tail


def is_per_channel(term: Value, result: Value, channel_axis: int) -> bool:
    """Tell whether a value broadcasts against a result as one element for each channel."""
    wanted = (result.shape[channel_axis], *[1] * (-channel_axis - 1))
    return term.shape == (*[1] * (term.rank - len(wanted)), *wanted)


def _biased_gelu(value: Value) -> Tail | None:
    """ONNX Runtime's optimiser joins a bias and a GELU in one node."""
    node = only_reader(value, *(f"com.microsoft.{op}" for op in _BIASED_GELUS))
    bias = node.optional_input(1) if node else None
    if node is None or bias is None or bias is value or node.input(0) is not value:
        return None
    return Tail(node.output, [node], bias, epilogue=Epilogue(_BIASED_GELUS[node.op]))


def _advance(tail: Tail, nodes: list[Node], term: Value) -> Value:
    tail.covers += nodes
    tail.output = nodes[-1].output
    return term


def _reshapes_after(value: Value, channel_axis: int) -> tuple[list[Node], Value]:
    nodes: list[Node] = []
    while channel_axis == -1 and (node := only_reader(value, *RESHAPES)):
        if node.inputs[0] is not value or node.output.shape[-1:] != value.shape[-1:] or node.binds:
            break
        nodes.append(node)
        value = node.output
    return nodes, value


def _addition(
    tail: Tail, channel_axis: int, *, per_channel: bool
) -> tuple[list[Node], Value] | None:
    views, value = _reshapes_after(tail.output, channel_axis)
    add = only_reader(value, "Add", "Sum")
    if add is None or len(add.inputs) != 2 or add.output.shape != value.shape:
        return None
    term = add.input(1 if add.input(0) is value else 0)
    if per_channel:
        fits = is_per_channel(term, value, channel_axis)
    else:
        fits = (*[1] * (value.rank - term.rank), *term.shape) == value.shape
    if not fits or term is value or is_large_shift(term):
        return None
    return [*views, add], term
