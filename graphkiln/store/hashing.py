"""Hashing bytes while they are written, which takes about as long."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

Chunk = bytes | memoryview

_CHUNK_BYTES = 1 << 20  # It stays in the cache from the read to the write.
_WORTH_A_THREAD = 256 << 10
_MOST_WAITING_BYTES = 16 << 20


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


class Hasher:
    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    @property
    def key(self) -> str:
        """The SHA-256 of all that has passed."""
        return self._digest.hexdigest()

    def passing(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Pass chunks on. A thread hashes them, while they are written and the next are made."""
        waiting: deque[tuple[Future[None], int]] = deque()
        behind = 0
        with ThreadPoolExecutor(1) as thread:
            for chunk in chunks:
                size = memoryview(chunk).nbytes
                if waiting or size > _WORTH_A_THREAD:
                    waiting.append((thread.submit(self._digest.update, chunk), size))
                    behind += size
                else:
                    self._digest.update(chunk)
                yield chunk
                while waiting and (behind > _MOST_WAITING_BYTES or waiting[0][0].done()):
                    hashing, size = waiting.popleft()
                    hashing.result()
                    behind -= size
            for hashing, _ in waiting:
                hashing.result()
