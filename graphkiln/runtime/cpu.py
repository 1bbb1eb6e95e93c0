"""What this process may use of the machine: its instruction sets and its cores."""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def cpu_features() -> frozenset[str]:
    """Return the system, the architecture and its extensions, spelled as Linux does."""
    machine = os.uname().machine
    features = {sys.platform, {"arm64": "aarch64"}.get(machine, machine)}
    with suppress(OSError), Path("/proc/cpuinfo").open() as cpuinfo:
        for line in cpuinfo:
            if line.startswith(("flags", "Features")):
                features.update(line.partition(":")[2].split())
                break
    return frozenset(features)


def missing_features(required: Iterable[str]) -> list[str]:
    return [feature for feature in required if feature not in cpu_features()]


def usable_cores() -> int:
    """Return how many cores the CPU affinity and the control groups' quotas allow."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *cgroup_quotas()])


def cgroup_quotas(
    membership: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup"
) -> Iterator[int]:
    """Yield the quota, in whole cores, of this process's control group and each above it."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = [name for name in group.split("/") if name]
        for depth in range(len(names) + 1):
            folder = "/".join([mount, controllers, *names[:depth]])
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            match " ".join(_read(f"{folder}/{name}") for name in files).split():
                case [quota, period] if quota.isdigit():  # No limit is "max" or -1.
                    yield math.ceil(int(quota) / int(period))


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text()
    return ""
