"""Using a store without changing it: no seal, no time of use, and no removal of what is damaged."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from graphkiln.store.files import Listing
from graphkiln.store.objects import Store
from graphkiln.store.remote import Remote
from graphkiln.store.streaming import chunks_of


def read_only(store: Store, scratch: Path) -> Store:
    """Return a view of a store. What it reads or writes, it keeps in `scratch`."""
    return Store(scratch, _Origin(store))


class _Origin(Remote):
    def __init__(self, store: Store) -> None:
        self._store = store
        self.shown = store.shown

    def read(self, name: str) -> bytes | None:
        return self._store.files.read(name)

    def list(self, prefix: str) -> Iterator[Listing]:
        return self._store.files.list(prefix)

    def size(self, name: str) -> int | None:
        if self._store.remote:
            return self._store.remote.size(name)
        with self._store.folder.reporting(), suppress(FileNotFoundError):
            return (self._store.folder.root / name).stat().st_size
        return None

    def download(self, name: str) -> Iterator[bytes]:
        if self._store.remote:
            yield from self._store.remote.download(name)
            return
        folder = self._store.folder
        with folder.reporting(), suppress(FileNotFoundError):
            try:
                with open(folder.locate(name), "rb") as file:
                    yield from chunks_of(file)
            except PermissionError:
                raise folder.unreadable(name) from None

    def write(self, name: str, data: bytes, sync: bool = True) -> None:
        pass

    def upload(self, file: str, name: str) -> None:
        pass

    def delete(self, name: str) -> None:
        pass
