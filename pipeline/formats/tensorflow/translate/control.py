"""If and Case as ONNX's If, and While as its Loop."""

from collections.abc import Sequence
from itertools import chain

from graphkiln.pipeline.codegen.ir import Unsupported
from graphkiln.pipeline.formats.tensorflow.nodes import constant_way, definition_of
from graphkiln.pipeline.formats.tensorflow.protos import attribute
from graphkiln.pipeline.formats.tensorflow.tensors import kind_of
from graphkiln.pipeline.formats.tensorflow.translate import lists
from graphkiln.pipeline.formats.tensorflow.translate.builder import OPSET, Builder
from graphkiln.pipeline.formats.tensorflow.translate.registry import translation
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.dtypes import BOOL, INT32
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.runtime.errors import ModelError


@translation("If", "Case")
def choose(b: Builder, selector: Value) -> Sequence[Value]:
    graphs, is_case = b.node.subgraphs, b.node.op == "Case"
    if selector.rank:
        raise Unsupported("its predicate is not a scalar")
    if (way := constant_way(selector, len(graphs), is_case)) is not None or len(graphs) == 1:
        return _inline(b, graphs[way or 0], [], "taken")
    *others, rest = (_own_copy(b, graph) for graph in graphs)
    count = len(rest.outputs)
    if not is_case:
        flag = b.cast(selector, BOOL)
        return b.several("If", count, flag, then_branch=rest, else_branch=others[0])
    # An index that is out of range takes the last branch.
    flags = [b.op("Equal", selector, way) for way in range(len(others))]
    for flag, branch in zip(flags[:0:-1], others[:0:-1], strict=True):
        name, ways = b.name(), {"then_branch": branch, "else_branch": rest}
        results = [Value(f"{name}:{n}") for n in range(count)]
        rest = Graph(
            [], results, [Node("If", [flag], [*results], ways, name, "", OPSET, b.node.sources)]
        )
    return b.several("If", count, flags[0], then_branch=others[0], else_branch=rest)


@translation("While")
def repeat(b: Builder, *initial: Value) -> list[Value]:
    condition, body = (_own_copy(b, graph) for graph in b.node.subgraphs)
    (going,) = _inline(b, condition, initial, "first")
    if going.dtype is not BOOL or going.rank:
        raise Unsupported("its condition is not one boolean")
    again = _renamed(condition, body.outputs, "next")
    tail = Graph([], [*again.outputs, *body.outputs], [*body.nodes, *again.nodes])
    state, formals, results, writes = [], [], [], {}
    for n, (value, formal, result) in enumerate(
        zip(initial, body.inputs, body.outputs, strict=True)
    ):
        if value.dtype is None and (found := _only_written(tail, formal, result)):
            writes[n] = found
            continue
        if value.dtype is None:
            formal, result = _carry_as_tensor(b, tail, formal, result, value)
        state.append(value if value.dtype else lists.as_tensor(b, value))
        formals.append(formal)
        results.append(result)
    tail.inputs = [Value(b.name()), Value(b.name()), *formals]
    tail.outputs = [*again.outputs, *results, *chain.from_iterable(writes.values())]
    edit.prune(tail)
    made = b.several("Loop", len(tail.outputs) - 1, None, going, *state, body=tail)
    finals, scans = iter(made), iter(made[len(state) :])
    outputs = []
    for n, value in enumerate(initial):
        if n in writes:
            outputs.append(lists.with_rows(b, value, next(scans), next(scans)))
        else:
            outputs.append(next(finals) if value.dtype else lists.add_list(b, next(finals)))
    return outputs


def _only_written(body: Graph, formal: Value, result: Value) -> list[Value] | None:
    """Return the index and the item, if the body sets one element of a list and never reads it.

    They become scan outputs.
    """
    readers = [node for node in body.nodes if not {formal, result}.isdisjoint(node.reads)]
    returned = [value for value in body.outputs if value in (formal, result)]
    if len(readers) != 1 or returned != [result] or readers[0].op != "TensorListSetItem":
        return None
    grows = attribute(definition_of(readers[0]), "resize_if_index_out_of_bounds")
    if grows or readers[0].outputs != [result] or readers[0].inputs[0] is not formal:
        return None
    return [readers[0].input(1), readers[0].input(2)]


def _carry_as_tensor(
    b: Builder, body: Graph, formal: Value, result: Value, items: Value
) -> tuple[Value, Value]:
    dtype, given, made = lists.element_type(b, items), Value(b.name()), Value(b.name())
    body.nodes.insert(0, lists.as_list(b, given, dtype, formal))
    inputs = [result, b.constant(-1, INT32)]
    body.nodes.append(b.untranslated("TensorListStack", inputs, made, element_dtype=dtype))
    return given, made


def _own_copy(b: Builder, graph: Graph) -> Graph:
    """Copy a subgraph. Where it read an outer list, it makes its own from the elements."""
    outer = [value for value in graph.outer_values() if kind_of(value) == "variant"]
    tensors = [lists.as_tensor(b, value) for value in outer]
    makers = [lists.as_list(b, tensor, tensor.dtype) for tensor in tensors]
    copy = edit.clone(
        graph, {value: node.output for value, node in zip(outer, makers, strict=True)}
    )
    copy.nodes[:0] = makers
    return copy


def _renamed(graph: Graph, inputs: Sequence[Value], suffix: str) -> Graph:
    """Copy a graph, to read these values instead of its inputs."""
    copies = dict(zip(graph.inputs, inputs, strict=True))
    copy = edit.clone(Graph([], graph.outputs, graph.nodes), copies)
    for node in copy.all_nodes():
        node.name += f"~{suffix}"
        for value in node.results:
            value.name += f"~{suffix}"
    return copy


def _inline(b: Builder, graph: Graph, inputs: Sequence[Value], suffix: str) -> list[Value]:
    copy = _renamed(graph, inputs, suffix)
    try:
        b.sweep(copy)
    except ModelError as error:
        raise Unsupported(f"in its subgraph, {error.message}") from None
    for node in copy.nodes:
        b.add(node)
    return copy.outputs
