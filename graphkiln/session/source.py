"""The model that a session was given."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from graphkiln.runtime.atomic import PRIVATE
from graphkiln.runtime.container import MAGIC


class Source(NamedTuple):
    content: Path | bytes  # The path is absolute, as the working folder may change.

    @property
    def name(self) -> str:
        if isinstance(self.content, bytes):
            return f"a model of {len(self.content):,} bytes"
        return str(self.content)

    @property
    def is_compiled(self) -> bool:
        """Whether it is a .kiln file, or a folder of them."""
        if isinstance(self.content, bytes):
            return self.content.startswith(MAGIC)
        with suppress(OSError):
            if is_file(self.content):
                with self.content.open("rb") as file:
                    return self.content.suffix == ".kiln" or file.read(len(MAGIC)) == MAGIC
            return any(self.content.glob("*.kiln"))
        return False

    def beside(self, name: str) -> Path | None:
        """Return the place of a file of external data."""
        return None if isinstance(self.content, bytes) else self.content.parent / name

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        if isinstance(self.content, Path):
            yield self.content
            return
        import tempfile  # Slow to import, and a warm start does without.

        with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
            (path := Path(folder, "model")).touch(PRIVATE)  # What is built from it inherits that.
            path.write_bytes(self.content)
            yield path


def is_file(path: Path) -> bool:
    """Unlike `Path.is_file`, it never raises."""
    with suppress(OSError, ValueError):
        return stat.S_ISREG(os.stat(path).st_mode)  # noqa: PTH116
    return False
