"""What a store needs of the place that holds it, and the plainest such place: a folder."""

import errno
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from graphkiln.runtime.errors import UnreachableError


class Listing(NamedTuple):
    name: str
    size: int
    used: float  # When it was last used or, where that is not kept, written.


class Files(Protocol):
    """Files by relative name. Each appears whole or not at all."""

    def read(self, name: str) -> bytes | None: ...
    def write(self, name: str, data: bytes) -> None: ...
    def delete(self, name: str) -> None: ...
    def list(self, prefix: str) -> Iterator[Listing]: ...


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def read(self, name: str) -> bytes | None:
        with self.reporting():
            try:
                return (self.root / name).read_bytes()
            except FileNotFoundError:
                return None

    def write(self, name: str, data: bytes) -> None:
        with self.draft([data]) as draft:
            self.publish(draft, name)

    def delete(self, name: str) -> None:
        with self.reporting():
            (self.root / name).unlink(missing_ok=True)

    def list(self, prefix: str) -> Iterator[Listing]:
        for path in (self.root / prefix).rglob("*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                if not path.is_dir():
                    used = max(status.st_atime, status.st_mtime)
                    yield Listing(path.relative_to(self.root).as_posix(), status.st_size, used)

    @contextmanager
    def draft(self, chunks: Iterable[bytes | memoryview]) -> Iterator[Path]:
        """Write a file that nobody else sees. It is removed unless it is published."""
        path = self.root / "drafts" / uuid.uuid4().hex
        try:
            with self.reporting():
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    file.writelines(chunks)
            yield path
        finally:
            with suppress(OSError):
                path.unlink()

    def publish(self, draft: Path, name: str) -> None:
        place = self.root / name
        with self.reporting():
            place.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(place)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn the system's errors into ones that say what to do about the store."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise UnreachableError(
                    f"There is no room in the store at {self.root.parent}: "
                    f"{os.strerror(error.errno)}.",
                    hint="Free some space, for example with `graphkiln cache gc --max-size 10GB`, "
                    "or set GRAPHKILN_STORE to a larger disk.",
                ) from None
            raise UnreachableError(
                f"The store at {self.root.parent} cannot be used: {error.strerror or error}.",
                hint="Set GRAPHKILN_STORE to a folder that this user can write.",
            ) from None
