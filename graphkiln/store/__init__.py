"""The content-addressed store, through which graphs, weights and models travel."""

from graphkiln.store.objects import DamagedError, Entry, Key, Store, open_store

__all__ = ["DamagedError", "Entry", "Key", "Store", "open_store"]
