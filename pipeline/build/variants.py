"""Lets a build take its packed weights from the last variant of the model that was built here.

That variant's .kiln is in the store anyway, so all that is kept is a list of what lies where in it.
A remote store is not asked: fetching a whole model takes longer than packing it.
"""

import json
from collections.abc import Mapping

from graphkiln.pipeline.build.recipes import Recipe
from graphkiln.pipeline.fingerprint import cache_key, remember
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.container import WEIGHTS_OFFSET
from graphkiln.store import DamagedError, Entry, Key, Store

Span = tuple[int, int]
"""An offset in the weights partition, and a size in bytes."""


class LastVariant:
    def __init__(self, model: Key, options: Options, store: Store) -> None:
        self._store = store.local
        self._key = cache_key("packed", model, options.target, options.precision)
        self._spans: Mapping[Recipe, Span] = {}
        if entry := self._store.peek(self._key):
            self._artefact = entry.needs[0]
            self._spans = json.loads(bytes(self._read(entry.key) or b"{}"))

    def __contains__(self, recipe: Recipe) -> bool:
        return recipe in self._spans

    def find(self, recipe: Recipe) -> memoryview | None:
        if recipe not in self._spans or (data := self._read(self._artefact)) is None:
            return None
        offset, size = self._spans[recipe]
        return data[WEIGHTS_OFFSET + offset :][:size]

    def replace(self, artefact: Key, spans: Mapping[Recipe, Span]) -> None:
        if spans:
            listing = self._store.put(json.dumps(spans).encode())
            remember(self._key, Entry(listing, (artefact,)), self._store)

    def _read(self, key: Key) -> memoryview | None:
        try:
            return self._store.map(key)
        except DamagedError:  # Nothing pins it, and the weights can be packed again.
            self._spans = {}
            return None
