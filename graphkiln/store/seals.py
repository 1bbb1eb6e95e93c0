"""Knowing that an object is sound without hashing hundreds of megabytes at every use.

A file that has been hashed is sealed: its modification time is set to the present second, plus a
fraction derived from that second, its key and its size. Any write or truncation breaks the seal.
Faults that leave no trace on the inode are caught by distrusting a seal that is old, or older than
the machine's last start, because a power cut can leave a renamed file without its data. Where
no seal can be set (the times are too coarse, or the file is another user's), each process hashes
the file itself, and trusts that for a minute while the inode stays as it was.
"""

import hashlib
import os
import time
import zlib
from contextlib import suppress
from io import FileIO

_ALWAYS_HASHED = 256 << 10  # Up to here, hashing costs about as much as opening the file.
_TRUSTED_SECONDS = 3600
_TRUSTED_UNSEALED_SECONDS = 60
_MOST_UNSEALED = 1000
_NANO = 10**9

_unsealed: dict[tuple[int, ...], float] = {}
"""The states of the files that were sound and took no seal, and until when they are trusted."""


def is_sound(path: str, key: str, trust_seal: bool = True) -> bool:
    """Say whether the file holds the bytes that its key names, and mark it as just used."""
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_size <= _ALWAYS_HASHED:
            sound = hashlib.sha256(file.readall()).hexdigest() == key
        elif trust_seal and _is_sealed(status, key):
            sound = True
        elif trust_seal and _is_trusted_unsealed(status):
            return True  # Marking it would change its state.
        else:
            return _hash_and_seal(file, path, key)
    if sound and time.time() - status.st_atime > 1:
        _set_times(path, status.st_mtime_ns)
    return sound


def seal(path: str, key: str, size: int) -> None:
    _set_times(path, _seal_time(int(time.time()), key, size))


def trusted_since(path: str, key: str) -> float | None:
    """Return from when on a damaged file may have been read unhashed, if it can have been."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if status.st_size <= _ALWAYS_HASHED:
        return None
    second = status.st_mtime_ns // _NANO
    kept_its_seal = status.st_mtime_ns == _seal_time(second, key, status.st_size)
    return second if kept_its_seal else status.st_mtime


def _is_sealed(status: os.stat_result, key: str) -> bool:
    second = status.st_mtime_ns // _NANO
    uptime = time.monotonic()  # Counts from the machine's start on Linux and macOS.
    fresh = 0 <= time.time() - second < min(_TRUSTED_SECONDS, uptime)
    return fresh and status.st_mtime_ns == _seal_time(second, key, status.st_size)


def _hash_and_seal(file: FileIO, path: str, key: str) -> bool:
    if hashlib.file_digest(file, "sha256").hexdigest() != key:
        return False
    seal(path, key, file.tell())
    # A build maps its source once for each weight, and must not hash it each time.
    if not _is_sealed(status := os.fstat(file.fileno()), key):
        if len(_unsealed) >= _MOST_UNSEALED:
            _unsealed.clear()
        _unsealed[_state(status)] = time.monotonic() + _TRUSTED_UNSEALED_SECONDS
    return True


def _is_trusted_unsealed(status: os.stat_result) -> bool:
    return time.monotonic() < _unsealed.get(_state(status), 0)


def _state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _seal_time(second: int, key: str, size: int) -> int:
    microseconds = 1 + zlib.crc32(f"{second} {key} {size}".encode()) % 999_999
    return second * _NANO + microseconds * 1000


def _set_times(path: str, modified: int) -> None:
    with suppress(OSError):  # Only a file's owner may; for others the seal stays as it is.
        os.utime(path, ns=(time.time_ns(), modified))
