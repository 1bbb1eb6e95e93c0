"""Merges constants into the weights partition: aligned, and each distinct content once."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping

from graphkiln.pipeline.build.memory import ALIGNMENT
from graphkiln.pipeline.graph.dtypes import Array, raw_bytes

_SAMPLES = 4096


class WeightTable:
    def __init__(self, loaders: Mapping[Hashable, Callable[[], Array]]) -> None:
        self._loaders = loaders
        self._digests: dict[Hashable, bytes] = {}
        self.numbers = {key: number for number, key in enumerate(loaders)}
        self.offsets: dict[Hashable, int] = {}  # Whole once `chunks` has run out.

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the partition, loading one constant at a time."""
        written: dict[bytes, list[Hashable]] = {}
        end = 0
        for key, load in self._loaders.items():
            data = raw_bytes(load())
            # Hashing everything would cost as much as packing it, so only lookalikes are hashed.
            lookalikes = written.setdefault(_sample(data), [])
            twin = next((k for k in lookalikes if self._digest(k) == self._digest(key, data)), None)
            self.offsets[key] = end if twin is None else self.offsets[twin]
            if twin is None:
                lookalikes.append(key)
                padding = -len(data) % ALIGNMENT
                end += len(data) + padding
                yield data
                yield bytes(padding)

    def _digest(self, key: Hashable, data: memoryview | None = None) -> bytes:
        if key not in self._digests:
            self._digests[key] = hashlib.sha256(data or raw_bytes(self._loaders[key]())).digest()
        return self._digests[key]


def _sample(data: memoryview) -> bytes:
    spread = data[:: len(data) // _SAMPLES | 1].tobytes()
    return hashlib.sha256(b"%d:" % len(data) + spread).digest()
