"""Reading TensorFlow's files without their weights."""

import re
from functools import lru_cache
from itertools import count

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from graphkiln.pipeline.formats.format import PutBeside
from graphkiln.pipeline.formats.tensorflow import checkpoint, protos
from graphkiln.pipeline.formats.tensorflow.protos import Message
from graphkiln.pipeline.formats.tensorflow.recognition import FROZEN, SAVED_MODEL, is_text
from graphkiln.runtime import wire
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Key, Store

_AGAIN = "Download or export the model again."

_MESSAGES = {FROZEN: protos.GraphDef, SAVED_MODEL: protos.SavedModel}
_INLINE_BYTES = 1024
_VALID_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./>-]*")

# The ways from a message to its constants' tensors: for each field number, what it holds.
_PATHS = {
    SAVED_MODEL: {2: "meta_graph"},
    "meta_graph": {2: FROZEN},
    FROZEN: {1: "node", 2: "library"},
    "library": {1: "function"},
    "function": {3: "node"},
    "node": {5: "entry"},
    "entry": {2: "attribute"},
    "attribute": {8: "tensor"},
}
_OP, _CONTENT = 2, 4


def read_meta_graph(form: str, key: Key, store: Store, name: str = "The model") -> Message:
    """Return the graph to serve. A frozen graph comes with no signatures. Do not change it."""
    data = store.map(key)
    if not is_text(data):
        return _served(_parse_binary(form, data, name), name)
    try:
        return _served(_parse_text(form, bytes(data)), name)
    except (text_format.ParseError, UnicodeDecodeError, RecursionError, ValueError) as error:
        raise ModelError(
            f"{name} is truncated or damaged: it is not a whole TensorFlow graph as text "
            f"({str(error)[:200]}).",
            _AGAIN,
        ) from None


def read_whole(form: str, data: bytes) -> Message:
    """Return the file's own message, weights included, for TensorFlow to load."""
    binary = _parse_text(form, data).SerializeToString() if is_text(data) else data
    whole = _MESSAGES[form].FromString(binary)
    for graph in graphs_of(whole):
        _repair_names(graph)
    return whole


def graphs_of(whole: Message) -> list[Message]:
    return (
        [whole] if isinstance(whole, protos.GraphDef) else [m.graph_def for m in whole.meta_graphs]
    )


def capture_files(
    form: str, model: Key, name: str, put_beside: PutBeside, store: Store
) -> dict[str, Key]:
    """Check a model, and store the files beside it."""
    meta, role = read_meta_graph(form, model, store, name), "The SavedModel's file"
    files = put_beside([checkpoint.INDEX] if has_variables(meta) else [], role)
    if files:
        files |= put_beside(checkpoint.data_files(store.map(files[checkpoint.INDEX])), role)
    # TensorFlow too loads a model that has lost an asset which no output needs.
    return files | put_beside(sorted(set(assets(meta).values())), role, optional=True)


def assets(meta: Message) -> dict[str, str]:
    """Return the files that a SavedModel reads, by the node that is given each one's name."""
    listed = list(meta.asset_file_def)
    if not listed and "saved_model_assets" in meta.collection_def:
        packed = meta.collection_def["saved_model_assets"].any_list.value
        listed = [protos.Asset.FromString(item.value) for item in packed]
    return {a.tensor_info.name.removesuffix(":0"): f"assets/{a.filename}" for a in listed}


def has_variables(meta: Message) -> bool:
    graph = meta.graph_def
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return bool(meta.saver_def.restore_op_name) and any(n.op == "RestoreV2" for n in nodes)


def with_content(node: Message, data: memoryview) -> Message:
    """Return a node with what was left in the file put back."""
    if node.op != "Const" or not protos.attribute(node, "value", protos.Tensor()).span.size:
        return node
    whole = protos.NodeDef.FromString(node.SerializeToString())
    tensor = whole.attr["value"].tensor
    tensor.tensor_content = bytes(data[tensor.span.offset :][: tensor.span.size])
    tensor.ClearField("span")
    return whole


def valid_name(wanted: str, taken: set[str]) -> str:
    """Return a name that TensorFlow allows and that is not taken, and take it."""
    stem = re.sub(r"[^A-Za-z0-9_./>-]", "_", wanted)
    name = stem = stem if _VALID_NAME.fullmatch(stem) else f"n{stem}"
    numbers = count(1)
    while name in taken:
        name = f"{stem}_{next(numbers)}"
    taken.add(name)
    return name


def _served(message: Message, name: str) -> Message:
    if isinstance(message, protos.GraphDef):
        meta = protos.MetaGraph(graph_def=message)
    else:
        # The graph for plain serving has the one tag; others add such as "gpu".
        graphs = sorted(message.meta_graphs, key=lambda m: len(m.meta_info_def.tags))
        served = [m for m in graphs if "serve" in m.meta_info_def.tags] or graphs
        meta = served[0] if served else protos.MetaGraph()
    if not meta.graph_def.node or not all(node.op for node in meta.graph_def.node):
        raise ModelError(f"{name} holds no TensorFlow graph: it is truncated or invalid.", _AGAIN)
    _repair_names(meta.graph_def)
    return meta


def _repair_names(graph: Message) -> None:
    """Rename the nodes whose names TensorFlow would refuse, as graph editors can leave them."""
    taken = {node.name for node in graph.node}
    repaired = {
        node.name: valid_name(node.name, taken)
        for node in graph.node
        if not _VALID_NAME.fullmatch(node.name)
    }
    for node in graph.node if repaired else ():
        node.name = repaired.get(node.name, node.name)
        for position, edge in enumerate(node.input):
            mark, name = ("^", edge[1:]) if edge.startswith("^") else ("", edge)
            stem = name if name in repaired else re.sub(r":\d+$", "", name)
            node.input[position] = mark + repaired.get(stem, stem) + name[len(stem) :]


@lru_cache(maxsize=1)  # Text is slow to parse, and each stage asks several times.
def _parse_text(form: str, data: bytes) -> Message:
    return text_format.Parse(data.decode(), _MESSAGES[form](), allow_unknown_field=True)


def _parse_binary(form: str, data: memoryview, name: str) -> Message:
    try:
        return _MESSAGES[form].FromString(_strip(data, 0, len(data), form))
    except (wire.MalformedError, DecodeError) as error:
        fault = "truncated" if isinstance(error, wire.TruncatedError) else "damaged"
        raise ModelError(
            f"{name} is {fault}: its {len(data):,} bytes are not a whole TensorFlow graph.", _AGAIN
        ) from None


def _strip(data: memoryview, start: int, end: int, kind: str) -> bytes | memoryview:
    """Return a message with the place of each large constant's content instead of the content."""
    fields = list(wire.fields(data, start, end))
    is_const = (f.number == _OP and bytes(data[f.payload : f.end]) == b"Const" for f in fields)
    if kind == "node" and not any(is_const):
        return data[start:end]
    parts: list[bytes | memoryview] = []
    for field in fields:
        size = field.end - field.payload
        inner = _PATHS.get(kind, {}).get(field.number)
        if field.delimited and size > _INLINE_BYTES and inner:
            stripped = bytes(_strip(data, field.payload, field.end, inner))
            parts.append(wire.delimited(field.number, stripped))
        elif size > _INLINE_BYTES and (kind, field.number) == ("tensor", _CONTENT):
            span = protos.Tensor(span={"offset": field.payload, "size": size})
            parts.append(span.SerializeToString())
        else:
            parts.append(data[field.start : field.end])
    return b"".join(parts)
