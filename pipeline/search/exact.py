"""The wide model's outputs, kept in the store. They are the costliest part of a measurement."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from graphkiln.pipeline.fingerprint import remember
from graphkiln.pipeline.formats.reference import Arrays
from graphkiln.pipeline.search.cases import Run
from graphkiln.pipeline.verify.data import decode_arrays, encode_arrays
from graphkiln.runtime.atomic import PRIVATE
from graphkiln.store import Entry, Key, Store

_MOST_BYTES = 16 << 20  # For one key. Further runs are repeated each time.


@contextmanager
def remembering(run: Run, key: Key, store: Store) -> Iterator[Run]:
    """Give a `run` that repeats no work. The key must settle its calls, and their order."""
    kept: dict[int, Arrays] = defaultdict(dict)
    if entry := store.lookup(key):
        for label, array in decode_arrays(store.get(entry.key)).items():
            number, _, name = label.partition(" ")
            kept[int(number)][bytes.fromhex(name).decode()] = array
    numbers, room = itertools.count(), 0 if entry else _MOST_BYTES

    def run_once(feeds: Arrays) -> Arrays:
        nonlocal room
        if (number := next(numbers)) in kept:
            return kept[number]
        outputs = run(feeds)
        if all(map(_is_plain, outputs.values())):
            room -= sum(array.nbytes for array in outputs.values())
            if room >= 0:
                kept[number] = outputs
        return outputs

    yield run_once
    if kept and not entry:
        arrays = {f"{n} {name.encode().hex()}": x for n in kept for name, x in kept[n].items()}
        remember(key, Entry(store.restricted(PRIVATE).put(encode_arrays(arrays))), store)


def _is_plain(value: object) -> bool:
    """Whether an .npz file gives it back as it is."""
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 1 and value.dtype != object
