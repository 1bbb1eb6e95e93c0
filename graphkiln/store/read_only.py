"""Using a store without changing it: no seal, no time of use, and no removal of what is damaged."""

from collections.abc import Iterator
from pathlib import Path

from graphkiln.store.files import Listing
from graphkiln.store.objects import Store
from graphkiln.store.remote import Remote


def read_only(store: Store, scratch: Path) -> Store:
    """Return a view of a store. What it reads or writes, it keeps in `scratch`."""
    return Store(scratch, _Origin(store))


class _Origin(Remote):
    def __init__(self, store: Store) -> None:
        self._files = store.files
        self.shown = store.shown

    def read(self, name: str) -> bytes | None:
        return self._files.read(name)

    def list(self, prefix: str) -> Iterator[Listing]:
        return self._files.list(prefix)

    def size(self, name: str) -> int | None:
        return self._files.size(name)

    def download(self, name: str) -> Iterator[bytes]:
        return self._files.download(name)

    def write(self, name: str, data: bytes, sync: bool = True) -> None:
        pass

    def upload(self, file: str, name: str) -> None:
        pass

    def delete(self, name: str) -> None:
        pass
