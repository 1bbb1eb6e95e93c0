"""The message classes of graph.proto, compiled on import, so that no TensorFlow is needed."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

Message = Any
"""An instance of one of these classes, which exist only at run time."""

REFERENCE = 100
"""Added to a data type, it makes the type of a reference to such a tensor."""


def _compile(schema: Path) -> FileDescriptorProto:
    """In this process, protoc would crash other libraries that link protobuf's C++."""
    with tempfile.NamedTemporaryFile(prefix="graphkiln-") as compiled:
        arguments = [f"-I{schema.parent}", f"-o{compiled.name}", schema.name]
        subprocess.run([sys.executable, "-P", "-m", "grpc_tools.protoc", *arguments], check=True)
        return FileDescriptorSet.FromString(compiled.read()).file[0]


_schema = _compile(Path(__file__).with_name("graph.proto"))
_types = _schema.enum_type[0].value  # A graph as text may name a reference to any of them.
for _type in _types[1:]:
    _types.add(name=f"{_type.name}_REF", number=_type.number + REFERENCE)
_pool = descriptor_pool.DescriptorPool()
_pool.Add(_schema)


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
