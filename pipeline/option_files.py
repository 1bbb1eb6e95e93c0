"""The files that options name. A stage uses each only as it was at submission.

Calibration files are copied into the store. A custom-op library has to be loaded where it lies,
so it is only checked. `Options.file_digests` has the digests of both.
"""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphkiln.pipeline.readers import Reading, locations
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.checksum import file_sha256
from graphkiln.runtime.errors import ChangedFileError, RequestError
from graphkiln.store import Key, Store

_ROLE = "The calibration file"


def put_samples(name: str, location: str, store: Store, reading: Reading) -> dict[str, Key]:
    """Store a calibration file, or a folder's files, under the name that the options have."""
    file = reading.open(location)  # A folder too is watched, for files that come or go.
    if locations.is_url(location) or not Path(location).is_dir():
        return {name: file.put(store, _ROLE, RequestError)}
    files = {
        f"{name}/{locations.as_text(path.name)}": reading.open(str(path))
        for path in sorted(filter(Path.is_file, Path(location).iterdir()))
    }
    return {name: file.put(store, _ROLE, RequestError) for name, file in files.items()}


def read_samples(name: str, options: Options, store: Store) -> bytes:
    """Return the bytes of a calibration file, or of all a folder's files in order."""
    digests = options.file_digests
    files = sorted(file for file in digests if name in (file, posixpath.dirname(file)))
    for file in files:
        # Release 0.1.0 queued its jobs with the digests alone.
        if not store.holds([digests[file]]) and Path(file).is_file():
            _check(file, store.put_file(Path(file)), options)
    return b"".join(store.map(digests[file]) for file in files)


@contextmanager
def libraries_unchanged(options: Options) -> Iterator[None]:
    """Refuse work that another version of a custom-op library would do, or has done."""
    _check_libraries(options)
    yield
    _check_libraries(options)


def _check_libraries(options: Options) -> None:
    for library in options.file_digests.keys() & options.custom_op_libraries:
        with suppress(OSError):  # Loading it will explain.
            _check(library, file_sha256(Path(library)), options)


def _check(file: str, digest: str, options: Options) -> None:
    if digest != options.file_digests[file]:
        raise ChangedFileError(
            f"{file} has changed since this build was asked for.",
            "Compile or submit again. Every worker needs the same file at that path.",
        )
