"""The table of translations, and how one is applied."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from graphkiln.pipeline.codegen.ir import Unsupported
from graphkiln.pipeline.formats.tensorflow.nodes import data, definition_of
from graphkiln.pipeline.formats.tensorflow.protos import Message, attribute
from graphkiln.pipeline.formats.tensorflow.tensors import kind_of
from graphkiln.pipeline.formats.tensorflow.translate.builder import Builder
from graphkiln.pipeline.graph.dtypes import BY_NAME
from graphkiln.pipeline.graph.model import Graph, Node, Value

F = TypeVar("F", bound=Callable[..., Any])

# Counts of inputs, and hints that never change a result.
_IDLE_ATTRIBUTES = frozenset(
    ["N", "use_cudnn_on_gpu", "validate_indices", "grad_a", "grad_b", "grad_x", "grad_y"]
)


@dataclass(frozen=True)
class Translation:
    function: Callable[..., Value | Sequence[Value]]
    keywords: frozenset[str]
    results: str | Sequence[str]
    pointwise: bool

    def outputs(self, node: Message) -> Sequence[str]:
        """Return the argument that each of a node's outputs belongs to."""
        if isinstance(self.results, str):
            return ["output"] * int(attribute(node, self.results, 1))
        return self.results


TRANSLATIONS: dict[str, Translation] = {}


def translation(
    *ops: str, outputs: str | Sequence[str] = ("output",), pointwise: bool = False
) -> Callable[[F], F]:
    """Register a function of a `Builder`, a node's inputs, and its attributes as keywords.

    A node with an attribute that is no keyword is declined, unless that is only a type. `outputs`
    names the operator's output arguments, or the attribute that counts those of its only one.
    A `pointwise` translation is done in whatever layout its operands already have.
    """

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)
        TRANSLATIONS.update(dict.fromkeys(ops, Translation(function, keywords, outputs, pointwise)))
        return function

    return register


def translate_node(
    node: Node, makers: Mapping[Value, Node], sweep: Callable[[Graph], None]
) -> list[Node] | str:
    """Return the nodes that stand for one whose inputs are typed, or the reason why none do."""
    builder, entry = Builder(node, makers, sweep), TRANSLATIONS[node.op]
    try:
        results = _apply(entry, builder, node)
    except Unsupported as refusal:
        return str(refusal)
    for position, value in enumerate(node.outputs):
        if value is not None and position >= len(results):
            return f"its output {position} is not supported"
        if value is not None:
            builder.nodes.append(builder.copy(results[position], value))
    return builder.nodes


def _apply(entry: Translation, builder: Builder, node: Node) -> Sequence[Value]:
    if len(inputs := data(node.inputs)) < len(node.inputs):
        raise Unsupported("it must wait for an operator with state")
    for value in inputs:
        if value.dtype is None and (kind := kind_of(value)) != "variant":
            raise Unsupported(
                f"the rank of {value.name!r} is not known (for an input, give its shape)"
                if kind in BY_NAME
                else f"it works on {kind} tensors"
            )
    definition, keywords = definition_of(node), {}
    for name, given in definition.attr.items():
        is_type = given.WhichOneof("value") == "type" or given.list.type
        if name in entry.keywords:
            keywords[name] = attribute(definition, name)
        elif not (is_type or name.startswith("_") or name in _IDLE_ATTRIBUTES):
            raise Unsupported(f"its attribute {name!r} is not supported")
    try:
        inspect.signature(entry.function).bind(builder, *inputs, **keywords)
    except TypeError as error:
        raise Unsupported(f"its inputs or attributes do not fit its operator ({error})") from None
    if entry.pointwise and (planar := builder.all_channels_first(inputs)):
        made = entry.function(builder, *planar, **keywords)
        assert isinstance(made, Value)
        return [builder.channels_last(made)]
    made = entry.function(builder, *inputs, **keywords)
    return [made] if isinstance(made, Value) else made
