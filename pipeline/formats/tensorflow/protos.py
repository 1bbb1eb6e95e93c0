"""The message classes of graph.proto, built without protoc and without TensorFlow."""

import re
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)

Message = Any
"""An instance of one of these classes, which exist only at run time."""

REFERENCE = 100
"""Added to a data type, it makes the type of a reference to such a tensor."""

_BLOCK = re.compile(r"^(enum|message) (\w+) \{(.*?)^\}", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"^ +(repeated |map<string, )?(\w+)>? (\w+) = (\d+);", re.MULTILINE)


def _read_schema(text: str) -> FileDescriptorProto:
    file = FileDescriptorProto(name="graph.proto", package="graphkiln.tensorflow", syntax="proto3")
    for kind, name, body in _BLOCK.findall(text):
        if kind == "enum":
            values = [(key, int(number)) for key, number in re.findall(r"(\w+) = (\d+);", body)]
            values += [(f"{key}_REF", number + REFERENCE) for key, number in values[1:]]
            file.enum_type.add(name=name, value=[{"name": k, "number": n} for k, n in values])
            continue
        oneofs = [{"name": oneof} for oneof in re.findall(r"oneof (\w+)", body)]
        message = file.message_type.add(name=name, oneof_decl=oneofs)
        for label, field_type, field, number in _FIELD.findall(body):
            if label.startswith("map"):
                entry = message.nested_type.add(name=f"{field.title().replace('_', '')}Entry")
                entry.options.map_entry = True
                _add_field(entry, "string", "key", 1)
                _add_field(entry, field_type, "value", 2)
                field_type = entry.name
            _add_field(message, field_type, field, int(number), repeated=bool(label))
    return file


def _add_field(
    message: DescriptorProto, kind: str, name: str, number: int, repeated: bool = False
) -> None:
    field = message.field.add(name=name, number=number)
    field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
    if kind.islower():
        field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type_name = kind
    if message.oneof_decl:
        field.oneof_index = 0


_pool = descriptor_pool.DescriptorPool()
_pool.Add(_read_schema(Path(__file__).with_name("graph.proto").read_text()))


def _message(name: str) -> Any:
    descriptor = _pool.FindMessageTypeByName(f"graphkiln.tensorflow.{name}")
    return message_factory.GetMessageClass(descriptor)


Asset = _message("Asset")
BundleEntry = _message("BundleEntry")
BundleHeader = _message("BundleHeader")
FunctionDef = _message("FunctionDef")
GraphDef = _message("GraphDef")
Library = _message("Library")
MetaGraph = _message("MetaGraph")
NodeDef = _message("NodeDef")
SavedModel = _message("SavedModel")
Tensor = _message("Tensor")

TYPE_NAMES = {
    value.number: value.name.removeprefix("DT_").lower()
    for value in _pool.FindEnumTypeByName("graphkiln.tensorflow.DataType").values
} | {1: "float32", 2: "float64", 19: "float16"}
"""NumPy's name for each type that it has, and TensorFlow's for the others."""

TYPE_CODES = {name: code for code, name in TYPE_NAMES.items()}


def attribute(node: Message, name: str, default: Any = None) -> Any:
    """Return an attribute as plain Python. Indexing `node.attr` would add one that is missing."""
    kind = node.attr[name].WhichOneof("value") if name in node.attr else None
    if kind is None:
        return default
    value = getattr(node.attr[name], kind)
    if kind == "list":
        return [item for _, items in value.ListFields() for item in items]
    return value.decode(errors="replace") if kind == "s" else value


def type_attributes(node: Message) -> set[str]:
    """Return the names of all the types that a node's attributes give."""
    codes = (code for a in node.attr.values() for code in (a.type, *a.list.type) if code)
    return {TYPE_NAMES.get(code % REFERENCE, "unknown") for code in codes}


def sizes_of(shape: Message) -> tuple[int | None, ...] | None:
    if shape.unknown_rank:
        return None
    return tuple(dim.size if dim.size >= 0 else None for dim in shape.dim)
