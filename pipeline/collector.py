"""Keeps Python's cycle collector from slowing work that makes many objects which live long."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 500_000  # More than a typical compile leaves.


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Imports, graphs and batches are such work: looking for cycles took 15% of a compile."""
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < _OBJECTS_BETWEEN_COLLECTIONS:  # It is off, or raised already.
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
