"""Replacing a file in one step."""

import os
from collections.abc import Iterable
from pathlib import Path


def replace_file(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Write a file whole, or not at all. A process that has the old one mapped keeps it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".graphkiln-{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            file.writelines(chunks)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
