"""The table of CPU features.

It gives clang's flags, the defines that kernels read, and the checks of the loader, of exported
libraries and of the kernels themselves. It lies here because the runtime is also installed alone.
"""

from typing import NamedTuple

EAX, EBX, ECX, EDX = range(4)
EXTENDED = 0x8000_0000  # The first of CPUID's second range of leaves.
_AVX, _AVX512, _TILES = 0x06, 0xE6, 0x6_0000
_AT_HWCAP, _AT_HWCAP2 = 16, 26

AMX = ("amx_tile", "amx_bf16", "amx_int8")
NO_AMX_VARIABLE = "GRAPHKILN_NO_AMX"
"""Set to anything but 0, it makes the loader and the kernels take the CPU for one without AMX."""


class Probe(NamedTuple):
    """A CPU has a feature if the `mask` bits of a word are `value`. In C it is a `kiln_probe`."""

    leaf: int  # Of CPUID. On Arm, the word's key in Linux's auxiliary vector.
    subleaf: int
    register: int
    mask: int
    value: int
    state: int = 0  # The registers that the system must save, as bits of XCR0.


class Feature(NamedTuple):
    architecture: str
    llvm_name: str  # Empty if it adds no instructions.
    probe: Probe


def _x86(llvm: str, leaf: int, subleaf: int, register: int, bit: int, state: int = 0) -> Feature:
    return Feature("x86_64", llvm, Probe(leaf, subleaf, register, 1 << bit, 1 << bit, state))


def _arm(llvm: str, key: int, bit: int) -> Feature:
    return Feature("aarch64", llvm, Probe(key, 0, 0, 1 << bit, 1 << bit))


FEATURES = {
    "ssse3": _x86("ssse3", 1, 0, ECX, 9),
    "fma": _x86("fma", 1, 0, ECX, 12, _AVX),
    "cx16": _x86("cx16", 1, 0, ECX, 13),
    "sse4_1": _x86("sse4.1", 1, 0, ECX, 19),
    "sse4_2": _x86("sse4.2", 1, 0, ECX, 20),
    "movbe": _x86("movbe", 1, 0, ECX, 22),
    "popcnt": _x86("popcnt", 1, 0, ECX, 23),
    "avx": _x86("avx", 1, 0, ECX, 28, _AVX),
    "f16c": _x86("f16c", 1, 0, ECX, 29, _AVX),
    "bmi1": _x86("bmi", 7, 0, EBX, 3),
    "avx2": _x86("avx2", 7, 0, EBX, 5, _AVX),
    "bmi2": _x86("bmi2", 7, 0, EBX, 8),
    "avx512f": _x86("avx512f", 7, 0, EBX, 16, _AVX512),
    "avx512dq": _x86("avx512dq", 7, 0, EBX, 17, _AVX512),
    "avx512cd": _x86("avx512cd", 7, 0, EBX, 28, _AVX512),
    "avx512bw": _x86("avx512bw", 7, 0, EBX, 30, _AVX512),
    "avx512vl": _x86("avx512vl", 7, 0, EBX, 31, _AVX512),
    "avx512vbmi": _x86("avx512vbmi", 7, 0, ECX, 1, _AVX512),
    "avx512_vnni": _x86("avx512vnni", 7, 0, ECX, 11, _AVX512),
    "avx_vnni": _x86("avxvnni", 7, 1, EAX, 4, _AVX),
    "avx512_bf16": _x86("avx512bf16", 7, 1, EAX, 5, _AVX512),
    "amx_bf16": _x86("amx-bf16", 7, 0, EDX, 22, _TILES),
    "amx_tile": _x86("amx-tile", 7, 0, EDX, 24, _TILES),
    "amx_int8": _x86("amx-int8", 7, 0, EDX, 25, _TILES),
    "abm": _x86("lzcnt", EXTENDED + 1, 0, ECX, 5),
    # Additions have their own units, beside those that multiply: the vendor is "AuthenticAMD".
    "spare_adders": Feature("x86_64", "", Probe(0, 0, ECX, 2**32 - 1, int.from_bytes(b"DMAc"))),
    "atomics": _arm("lse", _AT_HWCAP, 8),
    "asimdhp": _arm("fullfp16", _AT_HWCAP, 10),
    "asimddp": _arm("dotprod", _AT_HWCAP, 20),
    "i8mm": _arm("i8mm", _AT_HWCAP2, 13),
    "bf16": _arm("bf16", _AT_HWCAP2, 14),
    "sve2": _arm("", _AT_HWCAP2, 1),  # No kernel uses it. It tells Graviton 4 from Graviton 3.
}
"""By Linux's names, where it has one. Compiled files record them, so none may be renamed."""
