"""The description as a protobuf message, whose schema is derived from the dataclasses.

A field's number is its position in its class, counted from 1. So fields are only ever added at
the end, with a default, which is what they read as from older files.
"""

from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import cache
from types import NoneType
from typing import Any, get_args, get_origin

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from . import description
from .description import Description

_SCALARS = {
    bool: FieldDescriptorProto.TYPE_BOOL,
    int: FieldDescriptorProto.TYPE_INT64,
    float: FieldDescriptorProto.TYPE_DOUBLE,
    str: FieldDescriptorProto.TYPE_STRING,
}


@dataclass(frozen=True)
class Size:
    """Protobuf has no unions in lists, so a size is a message with one of these set."""

    number: int | None = None
    text: str | None = None


@dataclass(frozen=True)
class Shape:
    """A list cannot be absent, but a message that holds one can."""

    sizes: tuple[Size, ...]


@dataclass(frozen=True)
class _Field:
    name: str
    kind: Any  # A scalar type or a dataclass.
    repeated: bool


def encode(value: Description) -> bytes:
    data: bytes = _message_class()(**_to_plain(value)).SerializeToString(deterministic=True)
    return data


def decode(data: bytes, skip: Collection[str] = ()) -> Description:
    """Parse a description, leaving empty the lists whose field names are in `skip`."""
    value: Description = _from_message(Description, _message_class().FromString(data), skip)
    return value


def schema() -> FileDescriptorProto:
    file = FileDescriptorProto(name="kiln.proto", package="graphkiln", syntax="proto2")
    classes: list[type] = [Description]
    for kind in classes:
        message = file.message_type.add(name=kind.__name__)
        for number, field in enumerate(_fields(kind), 1):
            entry = message.field.add(name=field.name, number=number)
            entry.label = entry.LABEL_REPEATED if field.repeated else entry.LABEL_OPTIONAL
            entry.type = _SCALARS.get(field.kind, entry.TYPE_MESSAGE)
            if field.kind not in _SCALARS:
                entry.type_name = field.kind.__name__
                if field.kind not in classes:
                    classes.append(field.kind)
    return file


@cache
def _message_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("graphkiln.Description"))


@cache
def _fields(kind: Any) -> list[_Field]:
    return [_read_annotation(field.name, field.type) for field in fields(kind)]


def _read_annotation(name: str, annotation: Any) -> _Field:
    if NoneType in get_args(annotation):
        annotation = get_args(annotation)[0]
    if annotation == tuple[description.Size, ...]:
        return _Field(name, Shape, repeated=False)
    if get_origin(annotation) is tuple:
        return _Field(name, get_args(annotation)[0], repeated=True)
    return _Field(name, annotation, repeated=False)


def _to_plain(value: Any) -> Any:
    kind = value.__class__
    if not hasattr(kind, "__dataclass_fields__"):
        return value
    plain: dict[str, Any] = {}
    for field in _fields(kind):
        item = getattr(value, field.name)
        if field.repeated:
            plain[field.name] = item if field.kind in _SCALARS else [*map(_to_plain, item)]
        elif field.kind is Shape and item is not None:
            sizes = [{"text" if isinstance(size, str) else "number": size} for size in item]
            plain[field.name] = {"sizes": sizes}
        elif item is not None:
            plain[field.name] = _to_plain(item)
    return plain


def _from_message(kind: Any, message: Any, skip: Collection[str]) -> Any:
    if kind in _SCALARS:
        return message
    if kind is Shape:
        return tuple(size.text if size.HasField("text") else size.number for size in message.sizes)
    values: dict[str, Any] = {}
    for field in _fields(kind):
        item = getattr(message, field.name)
        if field.repeated:
            items = () if field.name in skip else item
            values[field.name] = tuple(_from_message(field.kind, each, skip) for each in items)
        elif message.HasField(field.name):
            values[field.name] = _from_message(field.kind, item, skip)
        else:
            values[field.name] = getattr(kind, field.name, None)  # The dataclass's default.
    return kind(**values)
