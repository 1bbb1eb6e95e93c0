"""What this process may use of the machine: its instruction sets and its cores.

Features come from the CPU as this process sees it. Under valgrind or qemu-user, /proc/cpuinfo
describes another.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from . import cgroups, native

_EAX, _EBX, _ECX = range(3)
_EXTENDED = 0x8000_0000
_AVX_STATE, _AVX512_STATE = 0x06, 0xE6
_AT_HWCAP = 16


class CpuidBit(NamedTuple):
    leaf: int
    subleaf: int
    register: int
    bit: int
    state: int = 0  # The registers that the system must save, as bits of XCR0.


X86_FEATURES = {
    "ssse3": CpuidBit(1, 0, _ECX, 9),
    "fma": CpuidBit(1, 0, _ECX, 12, _AVX_STATE),
    "cx16": CpuidBit(1, 0, _ECX, 13),
    "sse4_1": CpuidBit(1, 0, _ECX, 19),
    "sse4_2": CpuidBit(1, 0, _ECX, 20),
    "movbe": CpuidBit(1, 0, _ECX, 22),
    "popcnt": CpuidBit(1, 0, _ECX, 23),
    "avx": CpuidBit(1, 0, _ECX, 28, _AVX_STATE),
    "f16c": CpuidBit(1, 0, _ECX, 29, _AVX_STATE),
    "bmi1": CpuidBit(7, 0, _EBX, 3),
    "avx2": CpuidBit(7, 0, _EBX, 5, _AVX_STATE),
    "bmi2": CpuidBit(7, 0, _EBX, 8),
    "avx512f": CpuidBit(7, 0, _EBX, 16, _AVX512_STATE),
    "avx512dq": CpuidBit(7, 0, _EBX, 17, _AVX512_STATE),
    "avx512cd": CpuidBit(7, 0, _EBX, 28, _AVX512_STATE),
    "avx512bw": CpuidBit(7, 0, _EBX, 30, _AVX512_STATE),
    "avx512vl": CpuidBit(7, 0, _EBX, 31, _AVX512_STATE),
    "avx512_vnni": CpuidBit(7, 0, _ECX, 11, _AVX512_STATE),
    "avx_vnni": CpuidBit(7, 1, _EAX, 4, _AVX_STATE),
    "avx512_bf16": CpuidBit(7, 1, _EAX, 5, _AVX512_STATE),
    "abm": CpuidBit(_EXTENDED + 1, 0, _ECX, 5),
}
"""By Linux's names. Exported libraries check the same bits."""

ARM_FEATURES = {"atomics": 8, "asimdhp": 10, "asimddp": 20}
"""Bits of Linux's AT_HWCAP."""

_HAS_XGETBV = CpuidBit(1, 0, _ECX, 27)

# Python cannot ask the CPU, and the runtime has no compiler, so these two are machine code.
_CPUID = bytes.fromhex(  # void (uint32_t leaf, uint32_t subleaf, uint32_t registers[3])
    "53"  # push rbx
    "89f8 89f1 4989d0"  # mov eax, edi; mov ecx, esi; mov r8, rdx
    "0fa2"  # cpuid
    "418900 41895804 41894808"  # mov [r8], eax; mov [r8 + 4], ebx; mov [r8 + 8], ecx
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # uint32_t (void): xor ecx, ecx; xgetbv; ret


@cache
def cpu_features() -> frozenset[str]:
    """Return the system, the architecture and its extensions, spelled as Linux does."""
    machine = os.uname().machine
    features = {sys.platform, {"arm64": "aarch64"}.get(machine, machine)}
    if {"linux", "x86_64"} <= features:
        features.update(_x86_features())
    elif {"linux", "aarch64"} <= features:
        bits = native.libc().getauxval(ctypes.c_ulong(_AT_HWCAP))
        features.update(name for name, bit in ARM_FEATURES.items() if bits >> bit & 1)
    return frozenset(features)


def missing_features(required: Iterable[str]) -> list[str]:
    return [feature for feature in required if feature not in cpu_features()]


def usable_cores() -> int:
    """Return how many cores the CPU affinity and the control groups' quotas allow."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *cgroups.cpu_quotas()])


def _x86_features() -> list[str]:
    with native.executable(_CPUID + _XGETBV) as start:
        word = ctypes.c_uint32
        cpuid = ctypes.CFUNCTYPE(None, word, word, word * 3)(start)
        xgetbv = ctypes.CFUNCTYPE(word)(start + len(_CPUID))

        @cache  # A virtual machine traps each call.
        def ask(leaf: int, subleaf: int) -> list[int]:
            cpuid(leaf, subleaf, registers := (word * 3)())
            return list(registers)

        saved = xgetbv() if _is_set(_HAS_XGETBV, ask) else 0
        return [
            name
            for name, place in X86_FEATURES.items()
            if _is_set(place, ask) and saved & place.state == place.state
        ]


def _is_set(place: CpuidBit, cpuid: Callable[[int, int], list[int]]) -> bool:
    if place.leaf > cpuid(place.leaf & _EXTENDED, 0)[_EAX]:  # It would answer for another leaf.
        return False
    return bool(cpuid(place.leaf, place.subleaf)[place.register] >> place.bit & 1)
