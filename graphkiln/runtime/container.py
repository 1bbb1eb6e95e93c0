"""The layout of a .kiln file: a header, the partitions, and a table of them at the end.

The table comes last so that a writer can stream weights that do not fit in memory.
"""

import hashlib
import os
import stat
import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import Self

from . import schema
from .checksum import Checksum
from .description import Description
from .errors import ModelError
from .paths import refuse_url
from .values import Value, frozen

MAGIC = b"\x89KILN\r\n\x1a"
FORMAT_VERSION = 1
WEIGHTS_OFFSET = 4096
EXTERNAL_WEIGHTS, CODED_PORTS = 1, 2  # The required features.

PROVENANCE = ("tasks", "blocks", "placements", "fusions")
"""The bulk of a description, which running a model does not need."""

_HEADER = struct.Struct("<8sII")  # Magic, version, required features as bits.
_ENTRY = struct.Struct("<QQQ32s")  # Kind, offset, size, digest.
_FOOTER = struct.Struct("<Q32s8s")  # The table's size, its SHA-256, magic.
_ALIGNMENT = 64
_CHUNK_BYTES = 1 << 20

FilePath = str | os.PathLike[str]


class Kind(IntEnum):
    WEIGHTS = 1
    CODE = 2
    FUNCTIONS = 3
    DESCRIPTION = 4
    WEIGHTS_LINK = 5  # Only with external weights.


@frozen
class Partition(Value):
    offset: int
    size: int
    digest: bytes  # A SHA-256, but for the weights their checksum, wherever they lie.


def write_model(
    weights: Iterable[bytes | memoryview],
    finish: Callable[[], tuple[Description, bytes, bytes]],
    features: int = 0,
) -> Iterator[bytes | memoryview]:
    """Yield a file's bytes.

    Once the weights are out, `finish` gives the description, the native code and the framework
    functions.
    """

    def rest() -> dict[Kind, bytes]:
        description, code, functions = finish()
        encoded = schema.encode(description)
        return {Kind.CODE: code, Kind.FUNCTIONS: functions, Kind.DESCRIPTION: encoded}

    return write_partitions(weights, rest, features=features)


def write_partitions(
    weights: Iterable[bytes | memoryview],
    rest: Callable[[], dict[Kind, bytes]],
    external_checksum: bytes | None = None,
    features: int = 0,
) -> Iterator[bytes | memoryview]:
    features |= EXTERNAL_WEIGHTS if external_checksum else 0
    yield _HEADER.pack(MAGIC, FORMAT_VERSION, features).ljust(WEIGHTS_OFFSET, b"\0")
    checksum = Checksum()
    for chunk in weights:
        checksum.update(chunk)
        yield chunk
    digest, end = external_checksum or checksum.digest(), WEIGHTS_OFFSET + checksum.size
    table = _ENTRY.pack(Kind.WEIGHTS, WEIGHTS_OFFSET, checksum.size, digest)
    for kind, data in rest().items():
        padding = -end % _ALIGNMENT
        yield bytes(padding)
        yield data
        table += _ENTRY.pack(kind, end + padding, len(data), hashlib.sha256(data).digest())
        end += padding + len(data)
    yield table + _FOOTER.pack(len(table), hashlib.sha256(table).digest(), MAGIC)


def read_description(path: FilePath) -> Description:
    """Return what a .kiln file says about itself, whatever its target. None of its code runs."""
    with Container(path) as container:
        return container.description()


class Container:
    """An open .kiln file whose header and table have been checked."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        refuse_url(self.path, "The compiled model", "Download it first, and give its path.")
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise ModelError(f"{self.path} is not a file.", hint="Name a .kiln file.")
            self.file = self.path.open("rb")
        except OSError as error:
            raise ModelError(
                f"Cannot read {self.path}: {error.strerror}.",
                hint="Check the path. `graphkiln compile MODEL -o OUT.kiln` makes such a file.",
            ) from None
        try:
            self.size = os.fstat(self.file.fileno()).st_size
            self.features = self._check_header()
            self.partitions, self._table_and_footer = self._read_table()
        except BaseException:
            self.file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def read(self, kind: Kind) -> bytes:
        """Return a partition other than the weights, having checked its digest."""
        partition = self.partitions[kind]
        data = self._read_at(partition.offset, partition.size)
        if hashlib.sha256(data).digest() != partition.digest:
            raise damaged(self.path, f"its {kind.name.lower()} partition fails its checksum")
        return data

    def description(self, skip: Collection[str] = ()) -> Description:
        return schema.decode(self.read(Kind.DESCRIPTION), skip)

    def check_digest(self, expected: Collection[str], weights: bytes | memoryview) -> None:
        """Check the file's SHA-256, given its weights partition as it is in memory.

        That and the table are not read again, since the file may have changed meanwhile. The table
        then vouches for the other partitions, whenever they are read.
        """
        start = self.partitions[Kind.WEIGHTS].offset
        digest = hashlib.sha256(self._read_at(0, start))
        digest.update(weights)
        end = self.size - len(self._table_and_footer)
        for offset in range(start + len(weights), end, _CHUNK_BYTES):
            digest.update(self._read_at(offset, min(_CHUNK_BYTES, end - offset)))
        digest.update(self._table_and_footer)
        if (found := digest.hexdigest()) not in expected:
            wanted = " or ".join(sorted(expected))
            raise ModelError(
                f"{self.path} has the SHA-256 {found}, but {wanted} was expected.",
                hint="It is not the file that was built. Fetch it again, or check the digest.",
            )

    def _check_header(self) -> int:
        """Return the required features."""
        header = self._read_at(0, 64)
        if header.startswith(b"version https://git-lfs"):
            raise ModelError(
                f"{self.path} is a Git LFS pointer, not a model.", hint="Run `git lfs pull`."
            )
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise ModelError(
                f"{self.path} is not a .kiln file.",
                hint="Compile a source model first: graphkiln compile MODEL -o OUT.kiln",
            )
        if self.size < WEIGHTS_OFFSET + _FOOTER.size:
            raise damaged(self.path, "it is truncated" if self.size else "it is empty")
        _, version, features = _HEADER.unpack_from(header)
        if version != FORMAT_VERSION or features & ~(EXTERNAL_WEIGHTS | CODED_PORTS):
            raise ModelError(
                f"{self.path} needs a newer GraphKiln: it has format version {version} with "
                f"features {features:#x}, and this runtime reads version {FORMAT_VERSION}.",
                hint="Upgrade GraphKiln here, or compile the model again with this release.",
            )
        return int(features)

    def _read_table(self) -> tuple[dict[int, Partition], bytes]:
        footer_offset = self.size - _FOOTER.size
        footer = self._read_at(footer_offset, _FOOTER.size).ljust(_FOOTER.size)
        size, digest, magic = _FOOTER.unpack(footer)
        if magic != MAGIC:
            raise damaged(self.path, "it is truncated, or its end was changed")
        start = max(footer_offset - size, 0)
        table = self._read_at(start, min(size, WEIGHTS_OFFSET))
        if size % _ENTRY.size or hashlib.sha256(table).digest() != digest:
            raise damaged(self.path, "its table of partitions fails its checksum")
        partitions = {kind: Partition(*place) for kind, *place in _ENTRY.iter_unpack(table)}
        ends = [partition.offset + partition.size for partition in partitions.values()]
        if not {*Kind} - {Kind.WEIGHTS_LINK} <= {*partitions} or max(ends) != start:
            raise damaged(self.path, "its size is not the one that its table of partitions gives")
        return partitions, table + footer

    def _read_at(self, offset: int, size: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(size)


def damaged(path: Path, how: str) -> ModelError:
    return ModelError(f"{path} is damaged: {how}.", hint="Copy, download or compile it again.")
