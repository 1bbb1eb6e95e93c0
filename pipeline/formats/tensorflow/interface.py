"""A TensorFlow model's inputs and outputs, and the graph between them."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.tensorflow import files, protos
from graphkiln.pipeline.formats.tensorflow.dataflow import node_of
from graphkiln.pipeline.formats.tensorflow.grouping import group_leftovers
from graphkiln.pipeline.formats.tensorflow.importer import PLACEHOLDERS, Importer, require_assets
from graphkiln.pipeline.formats.tensorflow.nodes import data, make_node
from graphkiln.pipeline.formats.tensorflow.operators import load_tensorflow
from graphkiln.pipeline.formats.tensorflow.protos import TYPE_NAMES, Message, attribute, sizes_of
from graphkiln.pipeline.formats.tensorflow.ragged import leave_ragged_lists
from graphkiln.pipeline.formats.tensorflow.scopes import Bound
from graphkiln.pipeline.formats.tensorflow.state import INIT_SIGNATURE, INITIALISERS, LoadedImporter
from graphkiln.pipeline.formats.tensorflow.tensors import AGAIN, Sizes, declare, kind_of
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.dtypes import BY_NAME
from graphkiln.pipeline.graph.model import Graph, Value
from graphkiln.pipeline.graph.signature import Declared, Signature
from graphkiln.pipeline.request.faults import suggest
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.errors import ModelError, RequestError
from graphkiln.store import Store

_DEFAULT_SIGNATURE = "serving_default"
_LAST_WITHOUT_SCALAR_INPUTS = 21  # Until this version of GraphDef, no sizes meant any shape.

_ALWAYS_ELIMINATED = (
    "dead_code_elimination=off has no effect: a TensorFlow graph's dead branches always go."
)

# Nothing reads these, yet they are not what a model is for.
_NO_RESULT = re.compile(
    r"NoOp|Assert|Const|Placeholder.*|Var(iable|HandleOp|IsInit).*|ReadVariableOp|.*Assign.*|Save.*"
    r"|Restore.*|MergeV2Checkpoints|(Resource)?(Sparse)?Apply.*|.*Summary.*|PrintV2|Exit|Switch"
    r"|TensorList(Reserve|FromTensor|SetItem)"
    rf"|({'|'.join(INITIALISERS)}).*"
)


@dataclass(frozen=True)
class Model:
    meta: Message
    graph: Graph
    signature: Signature
    feeds: Mapping[str, str]  # The tensor of TensorFlow's graph for each input.
    fetches: Mapping[str, str]


def read_model(source: Source, store: Store, options: Options) -> Model:
    if options.custom_op_libraries:  # The importer looks their operators up.
        load_tensorflow("Loading custom_op_libraries", options.custom_op_libraries)
    meta = files.read_meta_graph(source.format, source.model, store)
    importer = LoadedImporter(meta, source, store)
    nodes = importer.top.flow.nodes
    served = _choose_signature(meta, options.signature)
    feeds, named = (_tensors_of(served.inputs), _tensors_of(served.outputs)) if served else ({}, {})
    _feed(importer, feeds)
    fetches = dict(_chosen(importer, options.outputs, named))
    firsts = (f"{name}:0" for name, node in nodes.items() if node.op not in ("NoOp", "Assert"))
    tensors = frozenset([*firsts, *named, *fetches])
    if options.outputs and not fetches:  # The check of the options will say so.
        offered = frozenset(named) or tensors  # A signature's keys are what users look for.
        return Model(meta, Graph([], [], []), Signature((), (), offered, frozenset(nodes)), {}, {})
    notes = [] if options.dead_code_elimination else [_ALWAYS_ELIMINATED]
    if not (fetches := fetches or named):
        fetches = {name: name for name in _sinks(importer)}
        notes.append(f"The outputs are the graph's sinks: {', '.join(fetches)}.")
    graph = _graph(importer, fetches)
    notes += importer.notes
    graph.inputs = _inputs(importer, graph, () if options.outputs else feeds)
    inputs = tuple(_declare(value, meta, nodes, served) for value in graph.inputs)
    leave_ragged_lists(graph)
    for inner in graph.all_graphs():
        group_leftovers(inner)
    outputs = tuple(Declared(name, "undefined", None) for name in fetches)
    ops = {node.name: node.op for node in graph.all_nodes()}
    names = frozenset([*nodes, *ops])
    signature = Signature(inputs, outputs, tensors | set(fetches), names, {}, ops, tuple(notes))
    feeds = {port.name: feeds.get(port.name, port.name) for port in inputs}
    return Model(meta, graph, signature, feeds, fetches)


def _tensors_of(ports: Mapping[str, Message]) -> dict[str, str]:
    return {key: ports[key].name for key in sorted(ports)}


def _feed(importer: Importer, feeds: Mapping[str, str]) -> None:
    """Put inputs in place of tensors. Several may be one node's, such as an iterator's."""
    fed: dict[str, dict[int, Value]] = defaultdict(dict)
    for key, tensor in feeds.items():
        importer.inputs.append(Value(key))
        fed[node_of(tensor)][_position(tensor)] = importer.inputs[-1]
    for node, values in fed.items():
        importer.top.bound[node] = Bound([values.get(n) for n in range(max(values) + 1)])


def _inputs(importer: Importer, graph: Graph, kept: Container[str]) -> list[Value]:
    """Return those that are read or `kept`: a signature's first, then in the file's order."""
    read = set(graph.outer_values())
    order = {f"{name}:0": position for position, name in enumerate(importer.top.flow.nodes)}
    inputs = [value for value in importer.inputs if value in read or value.name in kept]
    return sorted(inputs, key=lambda value: order.get(value.name, -1))


def _choose_signature(meta: Message, wanted: str) -> Message | None:
    names = sorted(name for name in meta.signature_def if name != INIT_SIGNATURE)
    if wanted and wanted not in names:
        hint = suggest(wanted, names, f"It has: {', '.join(names)}.") if names else "Leave it out."
        raise RequestError(f"The model has no signature {wanted!r}.", hint)
    name = wanted or (_DEFAULT_SIGNATURE if _DEFAULT_SIGNATURE in names else "")
    if not name and len(names) > 1:
        raise RequestError(
            f"The SavedModel has several signatures, and none is {_DEFAULT_SIGNATURE}.",
            hint=f"Choose one with --option signature=NAME. It has: {', '.join(names)}.",
        )
    if not names:
        if meta.HasField("object_graph_def"):
            raise ModelError(
                "The SavedModel has no signature, so it does not say what to compute.",
                hint="Save it with tf.saved_model.save(..., signatures=...), or with model.export.",
            )
        return None
    served = meta.signature_def[name or names[0]]
    for key, info in (*served.inputs.items(), *served.outputs.items()):
        if not info.name:
            raise ModelError(
                f"The signature's {key!r} is a sparse or ragged tensor.",
                hint="Export a signature that takes and returns its components as dense tensors.",
            )
    return served


def _chosen(
    importer: Importer, wanted: list[str], named: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Yield those of the outputs asked for that exist, each with its tensor."""
    for name in wanted:
        node, _, position = (name if ":" in name else f"{name}:0").partition(":")
        if name in named:
            yield name, named[name]
        elif node in importer.top.flow.nodes and position.isdecimal():
            importer.walk(importer.top, [node])
            if int(position) < len(importer.top.bound[node].outputs):
                yield f"{node}:{position}", f"{node}:{position}"


def _sinks(importer: Importer) -> list[str]:
    nodes = importer.top.flow.nodes
    read = {node_of(edge) for node in nodes.values() for edge in node.input}
    unread = [node for name, node in nodes.items() if name not in read]
    sinks = [node for node in unread if not _NO_RESULT.fullmatch(node.op)]
    # A loop's unused results and stray constants count only where nothing else does.
    for op in ("Exit", "Const"):
        sinks = sinks or [node for node in unread if node.op == op]
    importer.walk(importer.top, [node.name for node in sinks])
    names = []
    for node in sinks:
        outputs = importer.top.bound[node.name].outputs
        first_only = node.op.startswith(("FusedBatchNorm", "Merge"))
        kept = enumerate(outputs[:1] if first_only else outputs)
        names += [f"{node.name}:{n}" for n, value in kept if value and _can_return(importer, value)]
    if not names:
        raise ModelError("The graph has no outputs.", "Name them with --option outputs=NAME.")
    return names


def _can_return(importer: Importer, value: Value) -> bool:
    return value not in importer.variables and kind_of(value) not in ("resource", "variant")


def _graph(importer: Importer, fetches: Mapping[str, str]) -> Graph:
    scope = importer.top
    importer.walk(scope, fetches.values())
    results = scope.values(fetches.values())
    for name, value in zip(fetches, results, strict=True):
        if not _can_return(importer, value):
            raise ModelError(
                f"The output {name!r} is a handle or a list, which only TensorFlow can hold.",
                hint="Choose the output of a node that reads it.",
            )
    results[0] = importer.delay(scope, results[0], data(scope.after(fetches.values())))
    by_data = Graph([], results, [*scope.nodes])
    edit.prune(by_data)
    done = {value for node in by_data.nodes for value in node.results}
    owed = [t for t in scope.after(fetches.values()) if t in importer.changes and t not in done]
    outputs: list[Value] = []
    for name, value in zip(fetches, results, strict=True):
        if value.constant and not owed:
            value = Value.holding(name, value.constant)
        elif owed or value in outputs or (value not in done and value.name != name):
            result = Value(name, declared=value.declared)
            identity = protos.NodeDef(op="Identity")
            node = make_node(importer.name(f"{name}/output"), identity, [value, *owed], [result])
            scope.nodes.append(replace(node, sources=(node_of(fetches[name]),)))
            value, owed = result, []
        value.name = name
        outputs.append(value)
    graph = Graph([], outputs, scope.nodes)
    edit.prune(graph)
    require_assets(graph)
    read = {v for inner in graph.all_graphs() for v in inner.outputs}
    read.update(value for node in graph.all_nodes() for value in node.inputs if value)
    for node in graph.all_nodes():
        if not node.unsupported and not node.subgraphs:
            node.outputs = [value if value in read else None for value in node.outputs]
    return graph


def _declare(
    value: Value, meta: Message, nodes: Mapping[str, Message], served: Message
) -> Declared:
    """Give an input its declared type, and return that."""
    if served and value.name in served.inputs:
        info = served.inputs[value.name]
        code, sizes = _fed_type(info, nodes.get(node_of(info.name)), meta)
    else:
        node = nodes.get(node_of(value.name))
        if node is None or node.op not in PLACEHOLDERS:
            raise ModelError(
                f"A function of the model holds the Placeholder {value.name!r}.", AGAIN
            )
        code, sizes = attribute(node, "dtype", 0), _placeholder_sizes(node, meta)
        if served and TYPE_NAMES.get(code) != "resource":
            raise ModelError(
                f"The outputs need the Placeholder {node.name!r}, which the signature lacks.",
                hint="Add it to the signature's inputs, or choose other outputs.",
            )
    kind = TYPE_NAMES.get(code, "unknown")
    if kind not in (*BY_NAME, "string", "complex64", "complex128"):
        raise ModelError(
            f"The input {value.name!r} is a {kind} tensor, which a caller cannot give.",
            hint="Freezing leaves tables as such inputs: give the SavedModel instead.",
        )
    stem = value.name.removesuffix(":0")
    named = [f"{stem}_{n}" if size is None else size for n, size in enumerate(sizes or ())]
    shape = None if sizes is None else tuple(named)
    value.declared = declare(kind, shape)
    return Declared(value.name, kind, shape)


def _fed_type(info: Message, node: Message | None, meta: Message) -> tuple[int, Sizes]:
    """Return a signature's type and sizes. TensorFlow ignores its sizes, so they may be absent."""
    sizes = sizes_of(info.tensor_shape) if info.HasField("tensor_shape") else None
    if node is None:
        return info.dtype, sizes
    if node.op in (*PLACEHOLDERS, "PlaceholderWithDefault"):
        own = _placeholder_sizes(node, meta)
    else:
        shapes = attribute(node, "_output_shapes", [])[_position(info.name) :]
        own = sizes_of(shapes[0]) if shapes else None
    misfits = own is not None and (sizes is None or len(sizes) != len(own))
    return info.dtype, own if misfits else sizes


def _placeholder_sizes(node: Message, meta: Message) -> Sizes:
    shape = attribute(node, "shape")
    old = meta.graph_def.versions.producer <= _LAST_WITHOUT_SCALAR_INPUTS
    if shape is None or (old and not shape.dim):
        shape = next(iter(attribute(node, "_output_shapes", [])), None)
    return None if shape is None else sizes_of(shape)


def _position(tensor: str) -> int:
    position = tensor.partition(":")[2]
    return int(position) if position.isdecimal() else 0
