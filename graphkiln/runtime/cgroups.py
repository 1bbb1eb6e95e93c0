"""The limits that Linux's control groups, of version 1 or 2, put on this process."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP = "/proc/self/cgroup"
_MOUNT = "/sys/fs/cgroup"


def cpu_quotas(membership: str = _MEMBERSHIP, mount: str = _MOUNT) -> Iterator[int]:
    """Yield each quota in whole cores."""
    for folder in _groups("cpu", membership, mount):
        match _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # No limit is "max" or -1.
                yield math.ceil(int(quota) / int(period))


def memory_limits(membership: str = _MEMBERSHIP, mount: str = _MOUNT) -> Iterator[int]:
    """Yield each limit in bytes. Version 1 gives a huge number for none."""
    for folder in _groups("memory", membership, mount):
        limits = _words(folder, "memory.max", "memory.limit_in_bytes")
        yield from (int(limit) for limit in limits if limit.isdigit())


def _groups(controller: str, membership: str, mount: str) -> Iterator[Path]:
    """Yield the folders of the root and of each group down to this process's own.

    A container may see its own group as the root, and the other folders are then absent.
    """
    for line in _read(Path(membership)).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names none.
            names = [name for name in group.split("/") if name]
            yield from (Path(mount, controllers, *names[:n]) for n in range(len(names) + 1))


def _words(folder: Path, *files: str) -> list[str]:
    return [word for file in files for word in _read(folder / file).split()]


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""
