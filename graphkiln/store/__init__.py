"""The content-addressed store, through which graphs, weights and models travel."""

from graphkiln.store.objects import Entry, Key, Store, open_store

__all__ = ["Entry", "Key", "Store", "open_store"]
