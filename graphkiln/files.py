"""Writing results where the user asked: whole, or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphkiln.runtime.atomic import PUBLIC, mode_from, replace_file
from graphkiln.runtime.errors import RequestError
from graphkiln.runtime.paths import refuse_url_as_output


def check_destination(path: Path, *inputs: Path) -> None:
    """Refuse, before any work is done, a path that cannot or must not be written."""
    refuse_url_as_output(path)
    try:
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir():
            raise RequestError(f"The output {path} is a folder.", "Name a file in it.")
        if path.exists() and not path.is_file():
            raise RequestError(f"The output {path} is not an ordinary file.", "Name a new file.")
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise RequestError(f"{path} cannot be written in {folder}.", "Choose another place.")
    except (OSError, StopIteration):
        raise RequestError(f"{path} cannot be written.", "Choose another name.") from None
    for source in inputs:
        with suppress(OSError):
            if path.samefile(source):
                raise RequestError(f"The output {path} is also an input.", "Choose another name.")


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield the place that a path stands for, and explain any failure to write there."""
    try:
        yield path.resolve()
    except OSError as error:
        raise RequestError(
            f"{path} cannot be written: {error.strerror}.", "Make room, or choose another place."
        ) from None


def publish(path: Path, content: bytes, *sources: Path) -> None:
    """Write a file that is no more readable than the files that it was made from."""
    with writing(path) as place:
        replace_file(place, [content], mode_of(*sources))


def mode_of(*sources: Path) -> int:
    """Return the most that a file made from these may allow."""
    mode = PUBLIC
    for source in sources:
        with suppress(OSError):  # It may be a URL.
            mode &= mode_from(source.stat())
    return mode
