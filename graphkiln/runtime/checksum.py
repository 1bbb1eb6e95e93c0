"""Hashing files, and the weights' checksum: the SHA-256 of the XXH64 hashes of their blocks.

XXH64 runs at 12 GB/s on one core of Zen 3, where SHA-256 and zlib's CRC-32 run at 2. Blocks let
several threads check at once.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from xxhash import xxh64

BLOCK_BYTES = 2 << 20  # A huge page, which stays in the cache from its reading to its hashing.


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def combine(hashes: Iterable[int]) -> bytes:
    return hashlib.sha256(b"".join(each.to_bytes(8, "little") for each in hashes)).digest()


class Checksum:
    """Of bytes that come in pieces of any size."""

    def __init__(self) -> None:
        self.size = 0
        self._hashes: list[int] = []
        self._block = xxh64()

    def update(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest.nbytes:
            room = BLOCK_BYTES - self.size % BLOCK_BYTES
            piece, rest = rest.cast("B")[:room], rest.cast("B")[room:]
            self._block.update(piece)
            self.size += len(piece)
            if len(piece) == room:
                self._hashes.append(self._block.intdigest())
                self._block.reset()

    def hashes(self) -> list[int]:
        return self._hashes + ([self._block.intdigest()] if self.size % BLOCK_BYTES else [])

    def digest(self) -> bytes:
        return combine(self.hashes())
