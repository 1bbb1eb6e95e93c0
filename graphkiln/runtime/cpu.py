"""What this process may use of the machine: its instruction sets and its cores.

Features come from the CPU as this process sees it. Under valgrind or qemu-user, /proc/cpuinfo
describes another.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache

from . import cgroups, native
from .features import AMX, EAX, ECX, EXTENDED, FEATURES, NO_AMX_VARIABLE, Probe

_HAS_XGETBV = Probe(1, 0, ECX, 1 << 27, 1 << 27)

# Python cannot ask the CPU, and the runtime has no compiler, so these two are machine code.
_CPUID = bytes.fromhex(  # void (uint32_t leaf, uint32_t subleaf, uint32_t registers[4])
    "53"  # push rbx
    "89f8 89f1 4989d0"  # mov eax, edi; mov ecx, esi; mov r8, rdx
    "0fa2"  # cpuid
    "418900 41895804"  # mov [r8], eax; mov [r8 + 4], ebx
    "41894808 4189500c"  # mov [r8 + 8], ecx; mov [r8 + 12], edx
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # uint32_t (void): xor ecx, ecx; xgetbv; ret


@cache
def cpu_features() -> frozenset[str]:
    """Return the system, the architecture and its extensions, spelled as Linux does."""
    machine = os.uname().machine.replace("arm64", "aarch64")
    probes = {name: f.probe for name, f in FEATURES.items() if f.architecture == machine}
    if os.environ.get(NO_AMX_VARIABLE, "") not in ("", "0"):
        probes = {name: probe for name, probe in probes.items() if name not in AMX}
    find = _x86_features if machine == "x86_64" else _arm_features
    return frozenset([sys.platform, machine, *(find(probes) if sys.platform == "linux" else ())])


def missing_features(required: Iterable[str]) -> list[str]:
    return [feature for feature in required if feature not in cpu_features()]


def usable_cores() -> int:
    """Return how many cores the CPU affinity and the control groups' quotas allow."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *cgroups.cpu_quotas()])


def _arm_features(probes: dict[str, Probe]) -> list[str]:
    read = native.libc().getauxval
    return [name for name, p in probes.items() if read(ctypes.c_ulong(p.leaf)) & p.mask == p.value]


def _x86_features(probes: dict[str, Probe]) -> list[str]:
    with native.executable(_CPUID + _XGETBV) as start:
        word = ctypes.c_uint32
        cpuid = ctypes.CFUNCTYPE(None, word, word, word * 4)(start)
        xgetbv = ctypes.CFUNCTYPE(word)(start + len(_CPUID))

        @cache  # A virtual machine traps each call.
        def ask(leaf: int, subleaf: int) -> list[int]:
            cpuid(leaf, subleaf, registers := (word * 4)())
            return list(registers)

        saved = xgetbv() if _is_set(_HAS_XGETBV, ask) else 0
        return [name for name, p in probes.items() if _is_set(p, ask) and not p.state & ~saved]


def _is_set(probe: Probe, cpuid: Callable[[int, int], list[int]]) -> bool:
    if probe.leaf > cpuid(probe.leaf & EXTENDED, 0)[EAX]:  # It would answer for another leaf.
        return False
    return cpuid(probe.leaf, probe.subleaf)[probe.register] & probe.mask == probe.value
