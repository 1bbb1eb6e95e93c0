"""Overlapping waits: many requests at once, and hashing and writing while more bytes are made.

Executors are imported on use: they bring `logging`, and a session that only reads needs neither.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, TypeVar

Chunk = bytes | memoryview

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_CHUNK_BYTES = 1 << 20  # It stays in the cache from the read to the write.
_WORTH_A_THREAD = 256 << 10
_MOST_WAITING_BYTES = 16 << 20


def map_in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int
) -> Iterator[_Result]:
    """Map in order. An error or an interrupt waits for no other item."""
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads)
    try:
        yield from (pool.map if threads > 1 else map)(function, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def write_all(file: BinaryIO, chunks: Iterable[Chunk]) -> None:
    for _ in passing(chunks, file.write):
        pass


class Hasher:
    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    @property
    def key(self) -> str:
        """The SHA-256 of all that has passed."""
        return self._digest.hexdigest()

    def passing(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        return passing(chunks, self._digest.update)


def passing(chunks: Iterable[Chunk], consume: Callable[[Chunk], object]) -> Iterator[Chunk]:
    """Pass chunks on. A thread consumes them, in order, while the next are made."""
    from concurrent.futures import Future, ThreadPoolExecutor

    waiting: deque[tuple[Future[object], int]] = deque()
    behind = 0
    with ThreadPoolExecutor(1) as thread:
        for chunk in chunks:
            size = memoryview(chunk).nbytes
            if waiting or size > _WORTH_A_THREAD:
                waiting.append((thread.submit(consume, chunk), size))
                behind += size
            else:
                consume(chunk)
            yield chunk
            while waiting and (behind > _MOST_WAITING_BYTES or waiting[0][0].done()):
                consumed, size = waiting.popleft()
                consumed.result()
                behind -= size
        for consumed, _ in waiting:
            consumed.result()
