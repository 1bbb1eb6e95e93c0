"""A model's weights in memory, checked where they lie, so that what was checked is what runs."""

import ctypes
import hashlib
import mmap
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from xxhash import xxh64_intdigest

from . import native
from .arrays import view
from .checksum import BLOCK_BYTES, combine
from .container import Container
from .cpu import usable_cores
from .errors import ModelError
from .weights import Weights, open_weights

_HUGE_PAGE = 2 << 20
_MOST_READERS = 8  # Enough to use up the memory's bandwidth.
_BLOCKS_WORTH_A_READER = 4


class ResidentWeights:
    """Read-only memory, which is freed with this object."""

    def __init__(self, container: Container, mapped: bool, digests: Collection[str] | None) -> None:
        """`digests` are SHA-256s, one of which the whole file must have."""
        with open_weights(container) as weights:
            self.address = self._map(weights) if mapped else self._allocate(weights)
            hashes = self._take_blocks(weights, read=not mapped)
        data = self._view(0, weights.size)
        native.libc().mprotect(*_span(self.address, weights.size), mmap.PROT_READ)
        if digests is not None:
            container.check_digest(digests, b"" if weights.sha256 else data)
        weights.compare(combine(hashes), weights.checksum)
        # XXH64 finds accidents but not forgeries, which a caller who gives a digest has in mind.
        if weights.sha256 and (digests is not None or not weights.checksum):
            weights.compare(hashlib.sha256(data).digest(), weights.sha256)

    def _take_blocks(self, weights: Weights, read: bool) -> list[int]:
        """Return the blocks' hashes, having read each just before if it is not there yet."""
        hashes = [0] * -(-weights.size // BLOCK_BYTES)

        def take(number: int) -> None:
            start = number * BLOCK_BYTES
            block = self._view(start, min(BLOCK_BYTES, weights.size - start))
            if read:
                weights.read_into(block, start)
            hashes[number] = xxh64_intdigest(block)

        _in_parallel(take, len(hashes))
        return hashes

    def _view(self, start: int, size: int) -> memoryview:
        return view(self.address + start, [size], np.dtype(np.uint8)).data

    def _map(self, weights: Weights) -> int:
        with _explaining("mapped into memory", weights):
            size = weights.offset + weights.size
            return self._own(size, mmap.PROT_READ, weights.file.fileno()) + weights.offset

    def _allocate(self, weights: Weights) -> int:
        """Pages that are never written cost nothing, so there is room to align, and a margin."""
        with _explaining("read into memory", weights):
            start = self._own(weights.size + 2 * _HUGE_PAGE, mmap.PROT_READ | mmap.PROT_WRITE)
        address = start + _HUGE_PAGE - start % _HUGE_PAGE
        if advice := getattr(mmap, "MADV_HUGEPAGE", None):
            native.libc().madvise(*_span(address, weights.size // _HUGE_PAGE * _HUGE_PAGE), advice)
        return address

    def _own(self, size: int, access: int, descriptor: int = -1) -> int:
        start = native.map_memory(size, access, descriptor)
        weakref.finalize(self, native.unmap, start, size).atexit = False  # Threads may be running.
        return start


def _span(address: int, size: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(address), ctypes.c_size_t(size)


@contextmanager
def _explaining(action: str, weights: Weights) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(
            f"The {weights.size:,} bytes of weights in {weights.path} cannot be {action}: "
            f"{error.strerror}.",
            hint="Check the process's limits on memory. mapped=True needs the least, "
            "and needs the file on a local disk.",
        ) from None


def _in_parallel(work: Callable[[int], None], count: int) -> None:
    """An executor would refuse to work once the main thread has ended, as a server's may."""
    numbers, errors = iter(range(count)), list[BaseException]()

    def drain() -> None:
        try:
            while not errors and (number := next(numbers, None)) is not None:
                work(number)
        except BaseException as error:
            errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # At the limit on threads, fewer do the work.
        for _ in range(min(usable_cores(), _MOST_READERS, count // _BLOCKS_WORTH_A_READER) - 1):
            (helper := threading.Thread(target=drain)).start()
            helpers.append(helper)
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors.pop(0)
