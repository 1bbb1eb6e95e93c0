"""Reads a sorted table in LevelDB's format, as which TensorFlow writes a checkpoint's index."""

from collections.abc import Iterator

import cramjam
import google_crc32c

from graphkiln.pipeline.formats.tensorflow.recognition import TABLE_MAGIC
from graphkiln.runtime import wire

CHECKSUM_BYTES = 4

_FOOTER_BYTES = 48
_PLAIN, _SNAPPY = 0, 1
_MOST_SNAPPY_GROWTH = 32  # Its best is 64 bytes from 3.


def read_table(data: memoryview) -> dict[bytes, bytes]:
    """Raises `wire.MalformedError` if the table is damaged."""
    if data[-len(TABLE_MAGIC) :] != TABLE_MAGIC:
        raise wire.TruncatedError
    (_, _, *top), _ = varints(data, max(len(data) - _FOOTER_BYTES, 0), 4)
    places = (varints(handle, 0, 2)[0] for _, handle in _entries(_block(data, *top)))
    return {key: bytes(value) for place in places for key, value in _entries(_block(data, *place))}


def checksum(data: bytes | memoryview) -> int:
    """Return the CRC32C, rotated and offset as it is stored."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def varints(data: memoryview, position: int, count: int) -> tuple[list[int], int]:
    numbers = []
    for _ in range(count):
        number, position = wire.read_varint(data, position, len(data))
        numbers.append(number)
    return numbers, position


def _block(data: memoryview, offset: int, size: int) -> memoryview:
    """Return a block's content. A byte for its compression follows it, and then a checksum."""
    end = offset + size + 1
    stored = data[end : end + CHECKSUM_BYTES]
    if stored != checksum(data[offset:end]).to_bytes(CHECKSUM_BYTES, "little"):
        raise wire.MalformedError
    content, compression = data[offset : end - 1], data[end - 1]
    if compression == _PLAIN:
        return content
    if compression != _SNAPPY or varints(content, 0, 1)[0][0] > _MOST_SNAPPY_GROWTH * size:
        raise wire.MalformedError
    try:
        return memoryview(bytes(cramjam.snappy.decompress_raw(content)))
    except cramjam.DecompressionError:
        raise wire.MalformedError from None


def _entries(block: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Each key is stored as its difference from the one before."""
    restarts = int.from_bytes(block[-4:], "little")
    key, position = b"", 0
    while position < len(block) - 4 * (restarts + 1):
        (shared, own, length), position = varints(block, position, 3)
        key = key[:shared] + bytes(block[position : position + own])
        position += own + length
        yield key, block[position - length : position]
