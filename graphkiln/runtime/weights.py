"""Where a model's weights lie: in its .kiln file, or in a file that it links to."""

import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .checksum import BLOCK_BYTES, Checksum, combine
from .container import WEIGHTS_OFFSET, Container, FilePath, Kind, damaged, write_partitions
from .errors import ModelError
from .values import Value, frozen

_MAGIC = b"\x89KILW\r\n\x1a"
_IDENTITY = struct.Struct("<Q32s")  # The weights' size and SHA-256.


class LinkError(ModelError):
    """The file that a model links to is missing, or holds other weights."""


class Summary(NamedTuple):
    """What a file of weights, and a model that links to it, record of them."""

    size: int
    sha256: bytes
    block_hashes: list[int]

    @property
    def identity(self) -> bytes:
        return _IDENTITY.pack(self.size, self.sha256)

    @property
    def signature(self) -> bytes:
        """What the file starts with."""
        return _MAGIC + self.identity


@frozen
class Weights(Value):
    path: Path
    file: BinaryIO
    offset: int
    size: int
    checksum: bytes | None  # Older files have none.
    sha256: bytes | None = None  # Only external weights have one.

    def chunks(self) -> Iterator[bytearray]:
        """Yield the weights. If they turn out to be damaged, raise after the last."""
        expected = self.checksum or self.sha256
        found = Checksum() if self.checksum else hashlib.sha256()
        for start in range(0, self.size, BLOCK_BYTES):
            block = bytearray(min(BLOCK_BYTES, self.size - start))
            self.read_into(memoryview(block), start)
            if expected:
                found.update(block)
            yield block
        self.compare(found.digest(), expected)

    def read_into(self, buffer: memoryview, start: int) -> None:
        """Any number of threads may read at once."""
        while buffer:
            try:
                count = os.preadv(self.file.fileno(), [buffer], self.offset + start)
            except OSError as error:
                raise damaged(self.path, f"reading it fails with {error.strerror}") from None
            if not count:
                raise damaged(self.path, "it was truncated while it was being read")
            buffer, start = buffer[count:], start + count

    def compare(self, found: bytes, expected: bytes | None) -> None:
        if expected and found != expected:
            raise damaged(self.path, "its weights fail their checksum")

    def summarise(self) -> Summary:
        digest, checksum = hashlib.sha256(), Checksum()
        for chunk in self.chunks():
            digest.update(chunk)
            checksum.update(chunk)
        return Summary(self.size, digest.digest(), checksum.hashes())

    def as_file(self, summary: Summary) -> Iterator[bytes | memoryview]:
        """Yield the bytes of a file of weights."""
        yield summary.signature.ljust(WEIGHTS_OFFSET, b"\0")
        yield from (memoryview(chunk) for chunk in self.chunks())


def check_weights(path: FilePath) -> None:
    """Refuse a .kiln file whose weights are missing or damaged, whatever its target."""
    with Container(path) as container, open_weights(container) as weights:
        for _ in weights.chunks():
            pass


@contextmanager
def open_weights(container: Container) -> Iterator[Weights]:
    partition = container.partitions[Kind.WEIGHTS]
    checksum = partition.digest if any(partition.digest) else None
    if Kind.WEIGHTS_LINK not in container.partitions:
        yield Weights(container.path, container.file, partition.offset, partition.size, checksum)
        return
    link = container.read(Kind.WEIGHTS_LINK)
    identity, name = link[: _IDENTITY.size], os.fsdecode(link[_IDENTITY.size :])
    size, sha256 = _IDENTITY.unpack(identity)
    path, file = _follow_link(container.path, name, identity)
    with file:
        yield Weights(path, file, WEIGHTS_OFFSET, size, checksum, sha256)


def linked_model(container: Container, summary: Summary, name: str) -> Iterator[bytes | memoryview]:
    """Yield the bytes of a .kiln file like this one, but with its weights in the file `name`."""
    rest = {kind: container.read(kind) for kind in (Kind.CODE, Kind.FUNCTIONS, Kind.DESCRIPTION)}
    rest[Kind.WEIGHTS_LINK] = summary.identity + os.fsencode(name)
    return write_partitions([], lambda: rest, combine(summary.block_hashes), container.features)


def _follow_link(model: Path, name: str, identity: bytes) -> tuple[Path, BinaryIO]:
    """If the model's path is a symbolic link, the weights may lie beside either of its ends."""
    with suppress(LinkError):
        return _open_linked(model.parent / name, model, name, identity)
    return _open_linked(model.resolve().parent / name, model, name, identity)


def _open_linked(path: Path, model: Path, name: str, identity: bytes) -> tuple[Path, BinaryIO]:
    hint = f"Copy the file that was built with it to {name}, counted from the model's folder."
    try:
        file = path.open("rb")
    except OSError as error:
        raise LinkError(
            f"Cannot read the weights of {model} from {path}: {error.strerror}.", hint
        ) from None
    signature, size = _MAGIC + identity, WEIGHTS_OFFSET + _IDENTITY.unpack(identity)[0]
    if file.read(len(signature)) != signature or os.fstat(file.fileno()).st_size != size:
        file.close()
        raise LinkError(f"{path} is damaged, or is not the weights of {model}.", hint)
    return path, file
