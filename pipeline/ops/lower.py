"""Applies a node's lowering, or failing that the function body that ONNX gives for it."""

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from onnx import AttributeProto, helper

from graphkiln.pipeline.codegen.ir import Invalid, Tensor, Unsupported
from graphkiln.pipeline.codegen.ir.tensor import Stored
from graphkiln.pipeline.codegen.ir.trace import current_trace, require_bounded
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import OWN_DOMAIN, Graph, Node, RawAttribute, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.pipeline.ops.registry import Lowering, SizesVary, Subgraph, find_lowering
from graphkiln.pipeline.ops.schemas import function_body, output_types


def lower_node(
    node: Node, inputs: Sequence[Tensor | None], open_subgraph: Callable[[Graph], Subgraph]
) -> list[Tensor | None]:
    """Return a tensor for each of the node's outputs, within the current trace."""
    given = list(inputs)
    while given and given[-1] is None and node.domain != OWN_DOMAIN:
        given.pop()
    dtypes = tuple(x.dtype if x else None for x in given)
    types = output_types(node.domain, node.op, node.version, dtypes, len(node.outputs))
    entry = find_lowering(node.domain, node.op, node.version)
    if entry is None:
        return _lower_function(node, given)
    if entry.widens:
        given = [x.cast(x.dtype.wide) if x and x.dtype.is_float else x for x in given]
    keywords = {name: _decode(value, open_subgraph) for name, value in node.attributes.items()}
    made = _call(entry, given, keywords, len(node.outputs))
    results = [*made, *[None] * len(node.outputs)][: len(node.outputs)]
    for n, (value, result, dtype) in enumerate(zip(node.outputs, results, types, strict=True)):
        if value is not None and result is None:
            raise Unsupported(f"its output {n} is not supported")
        if result is not None and current_trace().binds:
            require_bounded(result.shape)
        if entry.widens and result and dtype and result.dtype is dtype.wide is FLOAT32:
            results[n] = result.cast(dtype)
    return results


def lower_graph(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Lower nodes that read only the graph's inputs and constants, within the current trace."""
    return _Body(graph, {}).run(inputs)


def _call(
    entry: Lowering, inputs: list[Tensor | None], keywords: dict[str, Any], output_count: int
) -> Sequence[Tensor | None]:
    if (unknown := keywords.keys() - entry.keywords) and not entry.takes_any_keyword:
        raise Unsupported(f"its attribute {min(unknown)!r} is not supported")
    if len(inputs) > entry.most_inputs:
        raise Unsupported(f"its input {len(inputs) - 1} is not supported")
    if "output_count" in entry.keywords:
        keywords["output_count"] = output_count
    if missing := entry.required - keywords.keys():
        raise Invalid(f"its attribute {min(missing)!r} is missing")
    for name, group in entry.groups.items():
        given = keywords.keys() & {each.name for each in fields(group)}
        keywords[name] = group(**{key: keywords.pop(key) for key in given})
    made = entry.function(*inputs, **keywords)
    return [made] if isinstance(made, Tensor) else made


def _decode(value: Any, open_subgraph: Callable[[Graph], Subgraph]) -> Any:
    if isinstance(value, Graph):
        return open_subgraph(value)
    if isinstance(value, Weight):
        return Stored(value)
    if not isinstance(value, RawAttribute):
        return value
    attribute = AttributeProto.FromString(value.data)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    if attribute.type == AttributeProto.TENSOR:
        raise Unsupported("it has a tensor attribute that is not numeric")
    return helper.get_attribute_value(attribute)


def _lower_function(node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    body = function_body(node, inputs)
    if body is None:
        domain = f" of the domain {node.domain}" if node.domain else ""
        raise Unsupported(f"the operator {node.op}{domain} has no native lowering")
    try:
        results = iter(lower_graph(body, [x for x in inputs if x is not None]))
    except SizesVary:
        raise Unsupported("its definition loops over tensors that change size") from None
    return [next(results) if value else None for value in node.outputs]


@dataclass
class _Body:
    """A function body, or a graph inside one, lowered node by node into the caller's trace."""

    graph: Graph
    outer: MutableMapping[Value, Tensor]
    varying: set[tuple[int, int]] = field(default_factory=set)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = ChainMap(dict(zip(self.graph.inputs, inputs, strict=True)), self.outer)

        def find(value: Value) -> Tensor:
            return Stored(value.constant) if value.constant else tensors[value]

        for node in self.graph.nodes:
            operands = [find(value) if value else None for value in node.inputs]
            results = lower_node(node, operands, lambda graph: _Body(graph, tensors))
            tensors.update((v, x) for v, x in zip(node.outputs, results, strict=True) if v and x)
        return [find(value) for value in self.graph.outputs]
