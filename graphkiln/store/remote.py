"""A store's files behind an fsspec URL, such as an S3 bucket."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from graphkiln.runtime.errors import GraphKilnError, UnreachableError
from graphkiln.store.files import LAYOUT, Listing
from graphkiln.store.streaming import map_in_threads
from graphkiln.store.urls import Url

_CHUNK = 32 << 20
REQUESTS_AT_ONCE = 16


class Remote:
    def __init__(self, url: str) -> None:
        self._url = Url.parse(url)
        self.shown = self._url.shown

    def read(self, name: str) -> bytes | None:
        with self._open(name) as (system, path), suppress(FileNotFoundError):
            return bytes(system.cat_file(path))
        return None

    def write(self, name: str, data: bytes, sync: bool = True) -> None:
        with self._open(name) as (system, path):
            system.pipe_file(path, data)

    def delete(self, name: str) -> None:
        with self._open(name) as (system, path), suppress(FileNotFoundError):
            system.rm_file(path)

    def list(self, prefix: str) -> Iterator[Listing]:
        with self._open(prefix) as (system, path):
            found = system.find(path, detail=True)
        for place, details in found.items():
            written = details.get("LastModified") or details.get("mtime") or time.time()
            used = written if isinstance(written, int | float) else written.timestamp()
            if name := place.removeprefix(path).strip("/"):  # Some servers list the folder itself.
                yield Listing(f"{prefix}/{name}", details["size"], used)

    def lacks(self, names: Sequence[str]) -> Sequence[str]:
        """Return those of these files that are not there."""
        sizes = map_in_threads(self.size, names, REQUESTS_AT_ONCE)
        return [name for name, size in zip(names, sizes, strict=True) if size is None]

    def upload(self, file: str, name: str) -> None:
        with self._open(name) as (system, path):
            system.put_file(file, path)

    def download(self, name: str) -> Iterator[bytes]:
        """Yield a file's bytes, or none if it is not there."""
        with (
            self._open(name) as (system, path),
            suppress(FileNotFoundError),
            system.open(path, "rb", cache_type="none") as file,
        ):
            while chunk := file.read(_CHUNK):
                yield chunk

    def size(self, name: str) -> int | None:
        with self._open(name) as (system, path), suppress(FileNotFoundError):
            return int(system.size(path))
        return None

    def abort_uploads(self, older_than: float) -> None:
        """Remove the parts that killed uploads left in S3, where no listing of files shows them."""
        with self._open("") as (system, path), suppress(PermissionError):  # It is a right apart.
            if "s3" not in system.protocol:
                return
            bucket, prefix, _ = system.split_path(path)
            for upload in _unfinished_uploads(system, bucket, prefix):
                if time.time() - upload["Initiated"].timestamp() > older_than:
                    names = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                    with suppress(FileNotFoundError):
                        system.call_s3("abort_multipart_upload", Bucket=bucket, **names)

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[Any, str]]:
        # fsspec keeps one client for each process, which is what a forked stage needs.
        try:
            system, root = self._url.open_file_system()
            yield system, f"{root.rstrip('/')}/{LAYOUT}/{name}"
        except GraphKilnError:
            raise
        except ImportError as error:
            raise UnreachableError(
                f"The store at {self.shown} needs another package: {error}.",
                hint="For S3: pip install 'graphkiln[s3]'",
            ) from None
        except Exception as error:  # Each backend has errors of its own, with no common root.
            raise UnreachableError(
                f"The store at {self.shown} cannot be used: {self._url.explain(error)}.",
                hint="Check GRAPHKILN_STORE, that the bucket exists, and the endpoint and keys "
                "(AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY).",
            ) from None


def _unfinished_uploads(system: Any, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
    """s3fs's own list is of the whole bucket, and stops at the first page."""
    after: dict[str, str] = {}
    while True:
        page = system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix, **after)
        yield from page.get("Uploads", ())
        if not page.get("IsTruncated"):
            return
        after = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}
