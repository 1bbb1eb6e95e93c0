"""Constant tensors. Large ones stay in the store, and the graph only says where."""

import math
from dataclasses import dataclass

import numpy as np

from graphkiln.pipeline.graph.dtypes import BY_NAME, Array, DType, raw_bytes
from graphkiln.store import Key, Store

_INLINE_BYTES = 1 << 14


@dataclass(frozen=True)
class Weight:
    dtype: DType
    shape: tuple[int, ...]
    data: bytes = b""  # The elements themselves, unless `key` names an object that holds them.
    key: Key | None = None
    offset: int = 0
    store: Store | None = None

    @classmethod
    def of(cls, array: Array, store: Store | None = None) -> "Weight":
        """Keep an array: in the store if it is large and there is one, else in the graph."""
        dtype = BY_NAME[array.dtype.name]
        if store is None or array.nbytes <= _INLINE_BYTES:
            return cls(dtype, array.shape, bytes(raw_bytes(array)))
        return cls(dtype, array.shape, key=store.put(raw_bytes(array)), store=store)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    def array(self) -> Array:
        """Return the elements, read-only and mapped rather than copied."""
        data = self.store.map(self.key) if self.store and self.key else self.data
        return np.frombuffer(data, self.dtype.numpy, self.size, self.offset).reshape(self.shape)
