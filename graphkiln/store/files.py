"""What a store needs of the place that holds it, and the plainest such place: a folder."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from graphkiln.runtime.atomic import PUBLIC, sync_path
from graphkiln.runtime.errors import UnreachableError
from graphkiln.store.access import Access
from graphkiln.store.streaming import Chunk, chunks_of, map_in_threads, write_all

LAYOUT = "v1"
"""The folder that holds everything in a store. Another layout would have another."""

BANK = "bank"
"""The folder of the tuning bank, inside that."""

_SYNCS_AT_ONCE = 16

_Result = TypeVar("_Result")


class Listing(NamedTuple):
    name: str
    size: int
    used: float  # When it was last used or, where that is not kept, written.


class Files(Protocol):
    """Files by relative name. Each appears whole or not at all.

    What is written survives a power cut, unless `sync` is off.
    """

    def read(self, name: str) -> bytes | None: ...
    def download(self, name: str) -> Iterator[bytes]: ...
    def size(self, name: str) -> int | None: ...
    def write(self, name: str, data: bytes, sync: bool = True) -> None: ...
    def delete(self, name: str) -> None: ...
    def list(self, prefix: str) -> Iterator[Listing]: ...


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._prefix = f"{root}/"

    def check_layout(self) -> None:
        """Refuse a store that holds only a later release's layout."""
        if os.path.exists(self.root):
            return
        place = self.root.parent
        with suppress(OSError):  # Using the store will explain it.
            if later := next(place.glob("v[0-9]*/objects"), None):
                raise UnreachableError(
                    f"The store at {place} has the layout {later.parent.name}, from a newer "
                    f"GraphKiln. This one reads {LAYOUT}.",
                    hint="Upgrade GraphKiln here, or set GRAPHKILN_STORE to another folder.",
                )

    def locate(self, name: str) -> str:
        return self._prefix + name

    def read(self, name: str) -> bytes | None:
        with self._reading(name) as path, suppress(FileNotFoundError), open(path, "rb", 0) as file:
            return file.readall()
        return None

    def download(self, name: str) -> Iterator[bytes]:
        with self._reading(name) as path, suppress(FileNotFoundError), open(path, "rb") as file:
            yield from chunks_of(file)

    def size(self, name: str) -> int | None:
        with self.reporting(), suppress(FileNotFoundError):
            return os.stat(self.locate(name)).st_size
        return None

    def write(self, name: str, data: bytes, sync: bool = True) -> None:
        with self.draft([data]) as draft:
            if sync:  # Before the rename, or a power cut could leave neither version.
                sync_path(draft)
            self.publish(draft, name)
            if sync:
                for folder in self._folders_of([name]):
                    sync_path(folder)

    def sync(self, names: Iterable[str]) -> None:
        """Write files and their names to the disk. Syncs made at once share a journal commit."""
        names = [*names]
        paths = [*map(self.locate, names), *map(str, self._folders_of(names))]
        with self.reporting():
            list(map_in_threads(sync_path, paths, _SYNCS_AT_ONCE if len(names) > 1 else 1))

    def delete(self, name: str) -> None:
        with self.reporting(), suppress(FileNotFoundError):
            os.unlink(self.locate(name))

    def list(self, prefix: str) -> Iterator[Listing]:
        def refuse(error: OSError) -> None:  # Or pins that cannot be listed would seem absent.
            if not isinstance(error, FileNotFoundError):
                raise self.explain(error) from None

        for folder, _, names in os.walk(self.locate(prefix), onerror=refuse):
            for path in (os.path.join(folder, name) for name in names):
                with suppress(FileNotFoundError):
                    status = os.stat(path)
                    used = max(status.st_atime, status.st_mtime)
                    yield Listing(path.removeprefix(self._prefix), status.st_size, used)

    @contextmanager
    def draft(self, chunks: Iterable[Chunk], mode: int = PUBLIC) -> Iterator[str]:
        """Write a file that nobody else sees. It is removed unless it is published."""
        path = self.locate(f"drafts/{os.urandom(16).hex()}")
        try:
            opener = partial(self._access.create_file, mode=mode)
            with self._in_its_folder(path, lambda: open(path, "xb", opener=opener)) as file:
                write_all(file, chunks)
            yield path
        except OSError as error:
            raise self.explain(error) from None
        finally:
            with suppress(OSError):
                os.unlink(path)

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Wait for this machine's other holders. A process that dies lets go."""
        path, flags = self.locate(f"locks/{name}"), os.O_RDWR | os.O_CREAT
        with self.reporting():
            lock = self._in_its_folder(path, lambda: self._access.create_file(path, flags, PUBLIC))
        try:
            with self.reporting():
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            with suppress(OSError):  # Closing would leave it to a child that was forked meanwhile.
                fcntl.flock(lock, fcntl.LOCK_UN)
            os.close(lock)

    def publish(self, draft: str, name: str) -> None:
        place = self.locate(name)
        self._in_its_folder(place, lambda: os.replace(draft, place))

    def make_folder(self, path: str) -> None:
        """Make a folder in the store, and those above it, for all who share the store."""
        with suppress(FileExistsError):
            self._in_its_folder(path, lambda: self._access.create_folder(path))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.explain(error) from None

    def explain(self, error: OSError) -> UnreachableError:
        """Turn the system's error into one that says what to do about the store."""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return UnreachableError(
                f"There is no room in the store at {self.root.parent}: {error.strerror}.",
                hint="Free some space, for example with `graphkiln cache gc --max-size 10GB`, "
                "or set GRAPHKILN_STORE to a larger disk.",
            )
        return UnreachableError(
            f"The store at {self.root.parent} cannot be used: {error.strerror or error}.",
            hint="Set GRAPHKILN_STORE to a folder that this user can write.",
        )

    @contextmanager
    def _reading(self, name: str) -> Iterator[str]:
        try:
            yield self.locate(name)
        except PermissionError:
            raise UnreachableError(
                f"This user may not read {self.locate(name)}.",
                hint="Check the store's permissions, and its writers' umask. A model is also no "
                "more readable than its source's files: chmod those, and build it again.",
            ) from None
        except OSError as error:
            raise self.explain(error) from None

    @cached_property
    def _access(self) -> Access:
        os.makedirs(self.root.parent, exist_ok=True)
        return Access(self.root.parent)

    def _in_its_folder(self, path: str, create: Callable[[], _Result]) -> _Result:
        """Create a file, making its folder only if that turns out to be missing."""
        try:
            return create()
        except FileNotFoundError:
            self.make_folder(os.path.dirname(path))
            return create()

    def _folders_of(self, names: Iterable[str]) -> set[Path]:
        """Return the folders on the way to these files, any of which may be new."""
        nearest = {Path(name) for name in set(map(os.path.dirname, names))}
        inner = {self.root / folder for path in nearest for folder in (path, *path.parents)}
        return inner | {self.root.parent}
