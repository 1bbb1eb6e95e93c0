"""Reads a SavedModel's variables where they lie, and checks each against its checksum.

The index has an entry for each tensor. That of a tensor saved in slices lists them, and each
slice then has an entry of its own.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphkiln.pipeline.formats.tensorflow import protos
from graphkiln.pipeline.formats.tensorflow.protos import TYPE_CODES, Message
from graphkiln.pipeline.formats.tensorflow.tables import (
    CHECKSUM_BYTES,
    checksum,
    read_table,
    varints,
)
from graphkiln.pipeline.formats.tensorflow.tensors import dtype_of, stored_shape
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime import wire
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Key, Store

INDEX = "variables/variables.index"

_AGAIN = "Copy the SavedModel's whole folder again, or export the model again."
_WHOLE_AXIS = -1

_Box = tuple[range, ...]
"""A part of a tensor: its indices along each axis."""


def data_files(index: memoryview) -> list[str]:
    count = _read_index(index)[0].num_shards
    return [f"variables/variables.data-{n:05}-of-{count:05}" for n in range(count)]


class Checkpoint:
    def __init__(self, files: Mapping[str, Key], store: Store) -> None:
        self._store = store
        _, self._entries = _read_index(store.map(files[INDEX]))
        self._shards = [(name, files[name]) for name in data_files(store.map(files[INDEX]))]

    def read(self, name: str, part: str = "") -> Weight | Message | None:
        """Return numbers as a weight and strings as a tensor. Any other kind of entry is None.

        `part` is as RestoreV2 takes it: "10 4 0,5:-" is the first 5 rows of a 10 by 4 tensor.
        """
        entry = self._entry(name.encode(), name)
        if dtype_of(entry.dtype) is None and entry.dtype != TYPE_CODES["string"]:
            return None
        shape = _shape_of(entry, name)
        wanted, whole = _parse_part(part, shape, name), tuple(map(range, shape))
        pieces = {} if entry.slices else {whole: entry}
        for piece in entry.slices:
            extents = [(e.start, e.length or _WHOLE_AXIS) for e in piece.extent]
            pieces[_box(extents, shape, name)] = self._entry(_slice_key(name, extents), name)
        if wanted in pieces:
            return self._stored(pieces[wanted], name)
        return self._assemble(wanted, pieces, entry.dtype, name)

    def _entry(self, key: bytes, name: str) -> Message:
        if key not in self._entries:
            raise ModelError(f"The SavedModel's variables lack {name!r}.", _AGAIN)
        return self._entries[key]

    def _assemble(
        self, wanted: _Box, pieces: Mapping[_Box, Message], code: int, name: str
    ) -> Weight | Message:
        dtype, filled = dtype_of(code), 0
        array = np.zeros([len(axis) for axis in wanted], dtype.numpy if dtype else object)
        for box, entry in pieces.items():
            shared = tuple(map(_overlap, wanted, box))
            if all(shared):
                if _shape_of(entry, name) != tuple(map(len, box)) or entry.dtype != code:
                    raise _misfit(name)
                piece = _as_array(self._stored(entry, name), box)
                array[_within(shared, wanted)] = piece[_within(shared, box)]
                filled += math.prod(map(len, shared))
        if filled != array.size:
            raise _misfit(name)
        return Weight.of(array, self._store) if dtype else _string_tensor(array.flat, array.shape)

    def _stored(self, entry: Message, name: str) -> Weight | Message:
        file, key = self._shards[entry.shard_id]
        if (size := self._store.size(key)) < entry.offset + entry.size:
            raise ModelError(
                f"{file} is truncated: it has {size:,} bytes, but {name!r} ends at byte "
                f"{entry.offset + entry.size:,}.",
                _AGAIN,
            )
        data = self._store.map(key)[entry.offset :][: entry.size]
        dtype, shape = dtype_of(entry.dtype), _shape_of(entry, name)
        damage = ModelError(f"{file} is damaged: {name!r} fails its checksum.", _AGAIN)
        if dtype is None:
            if (strings := _strings(data, math.prod(shape), entry.crc32c)) is None:
                raise damage
            return _string_tensor(strings, shape)
        if math.prod(shape) * dtype.size != entry.size:
            raise _misfit(name)
        if checksum(data) != entry.crc32c:
            raise damage
        return Weight(dtype, shape, key=key, offset=entry.offset, store=self._store)


def _read_index(data: memoryview) -> tuple[Message, dict[bytes, Message]]:
    try:
        table = read_table(data)
        header = protos.BundleHeader.FromString(table.pop(b""))
        entries = {key: protos.BundleEntry.FromString(value) for key, value in table.items()}
    except (wire.MalformedError, DecodeError, LookupError):
        raise ModelError(f"The SavedModel's {INDEX} is truncated or damaged.", _AGAIN) from None
    if header.endianness:
        raise ModelError("The SavedModel's variables are big-endian.", "Export it on x86 or Arm.")
    return header, entries


def _shape_of(entry: Message, name: str) -> tuple[int, ...]:
    return stored_shape(protos.Tensor(dtype=entry.dtype, tensor_shape=entry.shape), name)


def _strings(data: memoryview, count: int, crc: int) -> list[bytes] | None:
    """Split lengths, their own checksum and the strings. None means that they fail `crc`."""
    try:
        lengths, position = varints(data, 0, count)
    except wire.MalformedError:
        return None
    # The checksum covers the lengths as 32-bit numbers, not as they are stored.
    if sum(lengths) > len(data) or crc != checksum(
        np.array(lengths, "<u4").tobytes() + data[position:]
    ):
        return None
    ends = np.cumsum(lengths, dtype=int) + position + CHECKSUM_BYTES
    return [bytes(data[end - length : end]) for end, length in zip(ends, lengths, strict=True)]


def _string_tensor(strings: Any, shape: Sequence[int]) -> Message:
    sizes = {"dim": [{"size": size} for size in shape]}
    return protos.Tensor(dtype=TYPE_CODES["string"], tensor_shape=sizes, string_val=strings)


def _as_array(stored: Weight | Message, box: _Box) -> Any:
    if isinstance(stored, Weight):
        return stored.array()
    return np.array(stored.string_val, object).reshape([len(axis) for axis in box])


def _parse_part(part: str, shape: Sequence[int], name: str) -> _Box:
    if not part:
        return tuple(map(range, shape))
    axes = re.findall(r"(\d+),(\d+)|-", part)
    return _box(
        [(int(start or 0), int(count or _WHOLE_AXIS)) for start, count in axes], shape, name
    )


def _box(extents: Sequence[tuple[int, int]], shape: Sequence[int], name: str) -> _Box:
    if len(extents) != len(shape):
        raise _misfit(name)
    return tuple(
        range(size) if count == _WHOLE_AXIS else range(size)[start : start + count]
        for (start, count), size in zip(extents, shape, strict=True)
    )


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(inner: _Box, outer: _Box) -> tuple[slice, ...]:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(axis.start - whole.start, axis.stop - whole.start) for axis, whole in pairs)


def _slice_key(name: str, extents: Sequence[tuple[int, int]]) -> bytes:
    """Return the key of TensorFlow's EncodeTensorNameSlice: 0, the name, the rank, the extents."""
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + name.encode().replace(b"\0", b"\0\xff") + b"\0\1" + rank + numbers


def _ordered(number: int) -> bytes:
    """Write a signed number in n bytes with its first n bits inverted, so that keys sort by it."""
    size = max(number, ~number).bit_length() // 7 + 1
    marks = ((1 << size) - 1) << (7 * size)
    return (number % (1 << 8 * size) ^ marks).to_bytes(size, "big")


def _misfit(name: str) -> ModelError:
    return ModelError(f"The variable {name!r} does not fit its shape.", _AGAIN)
