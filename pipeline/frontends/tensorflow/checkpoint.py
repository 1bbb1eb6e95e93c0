"""Reads a SavedModel's variables where they lie.

The index is a sorted table in LevelDB's format, with an entry for each tensor.
"""

import math
from collections.abc import Iterator, Mapping

from google.protobuf.message import DecodeError

from graphkiln.pipeline.frontends import wire
from graphkiln.pipeline.frontends.tensorflow import protos
from graphkiln.pipeline.frontends.tensorflow.protos import TYPE_CODES, Message
from graphkiln.pipeline.frontends.tensorflow.tensors import dtype_of, stored_shape
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Key, Store

INDEX = "variables/variables.index"
MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
"""What an index ends with."""

_FOOTER_BYTES = 48
_CHECKSUM_BYTES = 4
_AGAIN = "Copy the SavedModel's whole folder again, or export the model again."


def data_files(index: memoryview) -> list[str]:
    count = protos.BundleHeader.FromString(_read_table(index)[""]).num_shards
    return [f"variables/variables.data-{n:05}-of-{count:05}" for n in range(count)]


class Checkpoint:
    def __init__(self, files: Mapping[str, Key], store: Store) -> None:
        self._store = store
        self._entries = _read_table(store.map(files[INDEX]))
        self._shards = [(name, files[name]) for name in data_files(store.map(files[INDEX]))]

    def read(self, name: str) -> Weight | Message | None:
        """Return numbers as a weight and strings as a tensor. Any other kind of entry is None."""
        if name not in self._entries:
            raise ModelError(f"The SavedModel's variables lack {name!r}.", _AGAIN)
        entry = protos.BundleEntry.FromString(self._entries[name])
        if entry.slices:
            return None
        file, key = self._shards[entry.shard_id]
        if (size := self._store.size(key)) < entry.offset + entry.size:
            raise ModelError(
                f"{file} is truncated: it has {size:,} bytes, but {name!r} ends at byte "
                f"{entry.offset + entry.size:,}.",
                _AGAIN,
            )
        tensor = protos.Tensor(dtype=entry.dtype, tensor_shape=entry.shape)
        dtype, shape = dtype_of(entry.dtype), stored_shape(tensor, name)
        if dtype is not None:
            if math.prod(shape) * dtype.size != entry.size:
                raise ModelError(f"The variable {name!r} does not fit its shape.", _AGAIN)
            return Weight(dtype, shape, key=key, offset=entry.offset, store=self._store)
        if entry.dtype != TYPE_CODES["string"]:
            return None
        data = self._store.map(key)[entry.offset :][: entry.size]
        tensor.string_val.extend(_strings(data, math.prod(shape)))
        return tensor


def _strings(data: memoryview, count: int) -> Iterator[bytes]:
    lengths, position = _varints(data, 0, count)
    position += _CHECKSUM_BYTES
    for length in lengths:
        yield bytes(data[position : position + length])
        position += length


def _read_table(data: memoryview) -> dict[str, bytes]:
    try:
        if data[-len(MAGIC) :] != MAGIC:
            raise wire.TruncatedError
        (_, _, *top), _ = _varints(data, max(len(data) - _FOOTER_BYTES, 0), 4)
        places = (_varints(handle, 0, 2)[0] for _, handle in _block(data, *top))
        entries = (entry for place in places for entry in _block(data, *place))
        table = {key.decode(errors="replace"): bytes(value) for key, value in entries}
        big_endian = protos.BundleHeader.FromString(table[""]).endianness
    except (wire.MalformedError, DecodeError, LookupError):
        raise ModelError(f"The SavedModel's {INDEX} is truncated or damaged.", _AGAIN) from None
    if big_endian:
        raise ModelError("The SavedModel's variables are big-endian.", "Export it on x86 or Arm.")
    return table


def _block(data: memoryview, offset: int, size: int) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the entries. Each key is stored as its difference from the one before."""
    if data[offset + size]:
        raise wire.MalformedError  # Compressed, which TensorFlow's writer never is.
    block = data[offset : offset + size]
    restarts = int.from_bytes(block[-4:], "little")
    key, position = b"", 0
    while position < size - 4 * (restarts + 1):
        (shared, own, length), position = _varints(block, position, 3)
        key = key[:shared] + bytes(block[position : position + own])
        position += own + length
        yield key, block[position - length : position]


def _varints(data: memoryview, position: int, count: int) -> tuple[list[int], int]:
    numbers = []
    for _ in range(count):
        number, position = wire.read_varint(data, position, len(data))
        numbers.append(number)
    return numbers, position
