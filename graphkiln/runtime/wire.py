"""Just enough of protobuf's wire format to step over weights, and to read a description."""

from collections.abc import Iterator
from typing import NamedTuple

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_KINDS = (_VARINT, _DELIMITED, *_FIXED_BYTES)


class MalformedError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(MalformedError):
    """A field runs past the end of its message."""


class Field(NamedTuple):
    number: int
    delimited: bool
    start: int  # Of the tag.
    payload: int
    end: int


def fields(data: memoryview, start: int, end: int, only: int = 0) -> Iterator[Field]:
    """Yield the fields of the message that fills data[start:end], or `only` those of a number."""
    while start < end:
        tag, payload = read_varint(data, start, end)
        number, kind = tag >> 3, tag & 7
        if number == 0 or kind not in _KINDS:
            raise MalformedError
        if kind == _DELIMITED:
            length, payload = read_varint(data, payload, end)
            stop = payload + length
        elif kind == _VARINT:
            stop = read_varint(data, payload, end)[1]
        else:
            stop = payload + _FIXED_BYTES[kind]
        if stop > end:
            raise TruncatedError
        if only in (0, number):
            yield Field(number, kind == _DELIMITED, start, payload, stop)
        start = stop


def delimited(number: int, payload: bytes) -> bytes:
    """Encode a field that holds a message."""
    return _varint(number << 3 | _DELIMITED) + _varint(len(payload)) + payload


def read_varint(data: memoryview, position: int, end: int) -> tuple[int, int]:
    if position < end and data[position] < 0x80:
        return data[position], position + 1
    value = shift = 0
    while position < end:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
        if shift > 63:
            raise MalformedError
    raise TruncatedError


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
