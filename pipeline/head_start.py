"""Writing a model to its destination while it is built, so that the disk has time to take it.

This saves reading the model back from the store, hashing it again, and waiting for the disk. It is
only ever a saving: after any fault, the model is delivered from the store.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from graphkiln.runtime.atomic import Draft
from graphkiln.store import Key
from graphkiln.store.streaming import Chunk, Hasher, passing


class HeadStart:
    """Its draft has no name, so nothing is left of it however the process ends."""

    def __init__(self, path: Path, mode: int) -> None:
        self._path, self._mode = path, mode
        self._draft: Draft | None = None
        self._hasher, self._access = Hasher(), self._find_access()

    def tap(self, chunks: Iterable[Chunk], hasher: Hasher) -> Iterator[Chunk]:
        """Copy an object on its way into the store, where `hasher` finds its key."""
        self.close()
        self._draft, self._hasher = Draft(self._path), hasher
        try:
            self._draft.begin(self._mode, self._path, may_be_named=False)
        except OSError:
            self.close()
        return passing(chunks, self._append)

    def draft_of(self, key: Key) -> Draft | None:
        """Return a draft that holds the whole of this object, and is as private as it must be."""
        fits = self._hasher.key == key and self._access == self._find_access()
        return self._draft if fits else None

    def close(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            draft.close()

    def _append(self, chunk: Chunk) -> None:
        try:
            if self._draft:
                self._draft.append(chunk)
        except OSError:
            self.close()

    def _find_access(self) -> tuple[int, int, int] | None:
        """The draft takes after the file that it replaces, which may change during a build."""
        with suppress(OSError):
            status = self._path.stat()
            return status.st_mode, status.st_uid, status.st_gid
        return None
