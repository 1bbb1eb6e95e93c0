"""Reading zip archives, which PyTorch and Keras save, without trusting them."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphkiln.runtime.errors import ModelError

ZIP_MAGIC = b"PK\x03\x04"

# Both frameworks store their members uncompressed, and zipping weights again gains little.
_MOST_GROWTH = 100
_FREE_BYTES = 64 << 20


def member_names(data: memoryview) -> list[str]:
    """Return nothing for what is not a whole archive."""
    try:
        return zipfile.ZipFile(_View(data)).namelist() if data[:4] == ZIP_MAGIC else []
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return []


@contextmanager
def open_archive(data: memoryview, name: str) -> Iterator[zipfile.ZipFile]:
    with reading(name), zipfile.ZipFile(_View(data)) as archive:
        size = sum(member.file_size for member in archive.infolist())
        if size > _FREE_BYTES + _MOST_GROWTH * len(data):
            raise ModelError(
                f"{name} unpacks to {size:,} bytes, over {_MOST_GROWTH} times its size.",
                "Give the file as its framework saved it, uncompressed.",
            )
        yield archive


def read_json(archive: zipfile.ZipFile, member: str) -> Any:
    return json.loads(archive.read(member))


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Blame a file for whatever its content does to the code that takes it apart."""
    malformed = (LookupError, ValueError, TypeError, AttributeError, RuntimeError, EOFError)
    try:
        yield
    except (*malformed, zipfile.BadZipFile, zlib.error) as error:
        raise ModelError(
            f"{name} is damaged, or of a version that is not known: {error!r:.200}.",
            "Download the model again, or save it with a current release of its framework.",
        ) from None


def objects_in(document: Any) -> Iterator[dict[str, Any]]:
    """Yield every object of a JSON document. One may be edited before its members are visited."""
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def refusal_of_code(name: str, what: str, remedy: str) -> ModelError:
    return ModelError(f"{name} holds {what}, and GraphKiln runs no code from a model.", remedy)


class _View(io.RawIOBase):
    """Unlike `BytesIO`, it does not copy."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._place = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, len(self._data))[whence])
        return self._place

    def read(self, size: int = -1) -> bytes:
        chunk = bytes(self._data[self._place : None if size < 0 else self._place + size])
        self._place += len(chunk)
        return chunk
