"""The description as a protobuf message, whose schema is derived from the dataclasses.

A field's number is its position in its class, counted from 1. So fields are only ever added at
the end, with a default, which is what they read as from older files.

Only writing uses the protobuf library: importing it takes 17 ms, longer than loading most models.
"""

import struct
from collections.abc import Collection
from dataclasses import fields
from functools import cache
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple, get_args, get_origin

from . import description, wire
from .description import Description
from .values import Value, frozen

if TYPE_CHECKING:
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

_SCALARS = {bool: "TYPE_BOOL", int: "TYPE_INT64", float: "TYPE_DOUBLE", str: "TYPE_STRING"}


@frozen
class Size(Value):
    """Protobuf has no unions in lists, so a size is a message with one of these set."""

    number: int | None = None
    text: str | None = None


@frozen
class Shape(Value):
    """A list cannot be absent, but a message that holds one can."""

    sizes: tuple[Size, ...]


class _Field(NamedTuple):
    name: str
    kind: Any  # A scalar type or a dataclass.
    repeated: bool


def encode(value: Description) -> bytes:
    data: bytes = _message_class()(**_to_plain(value)).SerializeToString(deterministic=True)
    return data


def decode(data: bytes, skip: Collection[str] = ()) -> Description:
    """Parse a description, leaving empty the lists whose field names are in `skip`."""
    value: Description = _read_message(Description, memoryview(data), 0, len(data), skip)
    return value


def schema() -> "FileDescriptorProto":
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

    file = FileDescriptorProto(name="kiln.proto", package="graphkiln", syntax="proto2")
    classes: list[type] = [Description]
    for kind in classes:
        message = file.message_type.add(name=kind.__name__)
        for number, field in enumerate(_fields(kind), 1):
            entry = message.field.add(name=field.name, number=number)
            entry.label = entry.LABEL_REPEATED if field.repeated else entry.LABEL_OPTIONAL
            entry.type = getattr(entry, _SCALARS.get(field.kind, "TYPE_MESSAGE"))
            if field.kind not in _SCALARS:
                entry.type_name = field.kind.__name__
                if field.kind not in classes:
                    classes.append(field.kind)
    return file


@cache
def _message_class() -> Any:
    from google.protobuf import descriptor_pool, message_factory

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


def _read_message(kind: Any, data: memoryview, start: int, end: int, skip: Collection[str]) -> Any:
    known = _fields(kind)
    # What is absent has the dataclass's default.
    values: dict[str, Any] = {
        f.name: [] if f.repeated else getattr(kind, f.name, None) for f in known
    }
    for found in wire.fields(data, start, end):
        if found.number <= len(known) and (field := known[found.number - 1]).name not in skip:
            value = _read_value(field.kind, data, found.payload, found.end, skip)
            if isinstance(items := values[field.name], list):
                items.append(value)
            else:
                values[field.name] = value
    return kind(*(tuple(v) if isinstance(v, list) else v for v in values.values()))


def _read_value(kind: Any, data: memoryview, start: int, end: int, skip: Collection[str]) -> Any:
    if kind is str:
        return str(data[start:end], "utf-8")
    if kind is float:
        return struct.unpack_from("<d", data, start)[0]
    if kind in _SCALARS:
        number = wire.read_varint(data, start, end)[0]
        return kind(number - (number >> 63 << 64))  # In two's complement.
    value = _read_message(kind, data, start, end, skip)
    if kind is Shape:
        return tuple(size.number if size.text is None else size.text for size in value.sizes)
    return value
