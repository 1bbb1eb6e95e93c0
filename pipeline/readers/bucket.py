"""Files in S3, and in any other file system that fsspec knows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from graphkiln.pipeline.readers import locations
from graphkiln.pipeline.readers.file import CHUNK_BYTES, RemoteFile
from graphkiln.runtime.errors import ModelError
from graphkiln.store.urls import Url

# Each file system has its own names for them. Its other details may change with a mere reading.
_VERSION_DETAILS = (
    *("size", "ETag", "etag", "generation", "xet_hash"),
    *("LastModified", "last_modified", "mtime", "modify", "created"),
)


class BucketFile(RemoteFile):
    _version: list[Any] | None = None

    def beside(self, relative: str) -> "BucketFile":
        name = locations.inner_path(self.shown, relative)
        model = self._url
        if model.query.startswith("versionId="):
            model = replace(model, query="")
            if not self._is_at(model):
                raise ModelError(
                    f"{self.shown} is named at an old version, which does not say which version "
                    f"of {relative} goes with it.",
                    "Copy both files of that version into a folder of their own.",
                )
        return BucketFile(model.beside(name))

    def has_changed(self, has_company: bool) -> bool:
        return self._version is not None and not self._is_at(self._url)

    def _chunks(self) -> Iterator[bytes]:
        self._version = _version_at(self._url)
        system, path = self._url.open_file_system()
        with system.open(path, "rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def _is_at(self, url: Url) -> bool:
        try:
            return _version_at(url) == self._version
        except Exception:  # Each file system has errors of its own. Reading again will show it.
            return False


def _version_at(url: Url) -> list[Any]:
    system, path = url.open_file_system()
    details = system.info(path)
    if details["type"] == "directory":
        raise IsADirectoryError
    return [details.get(name) for name in _VERSION_DETAILS]
