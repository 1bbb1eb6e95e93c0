"""Where a model's weights lie: in its .kiln file, or in a file that it links to."""

import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .atomic import replace_file
from .container import EXTERNAL_WEIGHTS, WEIGHTS_OFFSET, Container, Kind, write_partitions
from .errors import ModelError

_MAGIC = b"\x89KILW\r\n\x1a"
_IDENTITY = struct.Struct("<Q32s")  # The weights' size and SHA-256.
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Weights:
    file: BinaryIO
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size

    def chunks(self) -> Iterator[bytes]:
        for start in range(self.offset, self.end, _CHUNK):
            yield os.pread(self.file.fileno(), min(_CHUNK, self.end - start), start)

    def identity(self) -> bytes:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return _IDENTITY.pack(self.size, digest.digest())

    def as_file(self, identity: bytes) -> Iterator[bytes]:
        """Yield the bytes of a weights file."""
        yield file_signature(identity).ljust(WEIGHTS_OFFSET, b"\0")
        yield from self.chunks()


def file_signature(identity: bytes) -> bytes:
    """Return what a file of these weights starts with."""
    return _MAGIC + identity


@contextmanager
def open_weights(container: Container, check_digest: bool = False) -> Iterator[Weights]:
    if Kind.WEIGHTS_LINK not in container.partitions:
        partition = container.partitions[Kind.WEIGHTS]
        yield Weights(container.file, partition.offset, partition.size)
        return
    link = container.read(Kind.WEIGHTS_LINK)
    identity, name = link[: _IDENTITY.size], os.fsdecode(link[_IDENTITY.size :])
    path = container.path.resolve().parent / name
    hint = f"Copy the file that was built with it to {name}, counted from the model's folder."
    try:
        file = path.open("rb")
    except OSError as error:
        raise ModelError(
            f"Cannot read the weights of {container.path} from {path}: {error.strerror}.", hint
        ) from None
    with file:
        weights = Weights(file, WEIGHTS_OFFSET, _IDENTITY.unpack(identity)[0])
        if (
            not file.read(WEIGHTS_OFFSET).startswith(file_signature(identity))
            or os.fstat(file.fileno()).st_size != weights.end
            or (check_digest and weights.identity() != identity)
        ):
            raise ModelError(f"{path} is damaged, or is not the weights of {container.path}.", hint)
        yield weights


def move_weights_out(path: Path, destination: Path) -> None:
    """Rewrite a .kiln file so that it links to its weights, which go to `destination`."""
    path = path.resolve()
    with Container(path) as container, open_weights(container) as weights:
        identity = weights.identity()
        replace_file(destination, weights.as_file(identity))
        rest = {
            kind: container.read(kind) for kind in (Kind.CODE, Kind.FUNCTIONS, Kind.DESCRIPTION)
        }
    name = os.path.relpath(destination.resolve(), path.parent)
    rest[Kind.WEIGHTS_LINK] = identity + os.fsencode(name)
    replace_file(path, write_partitions([], lambda: rest, EXTERNAL_WEIGHTS))
