"""The CPUs that models are compiled for."""

from dataclasses import dataclass, replace

from graphkiln.runtime.cpu import missing_features
from graphkiln.runtime.errors import RequestError
from graphkiln.runtime.features import AMX


@dataclass(frozen=True)
class Target:
    name: str
    cpu_features: tuple[str, ...]
    """The system, the architecture, and the features of runtime/features.py that it requires."""
    flags: tuple[str, ...]  # Clang's, for the platform and for tuning. The features add theirs.
    lanes: int  # Floats in a vector register.
    tile_rows: int = 6  # The GEMM micro-kernel keeps tile_rows x tile_vectors accumulators.
    tile_vectors: int = 2
    traits: tuple[str, ...] = ()
    """Features that only some of its CPUs have. Kernels carry both methods, and ask at run time."""
    assumed: tuple[str, ...] = ()  # Features that its system guarantees, and so are never probed.
    qemu_cpu: str = ""  # The oldest that has its instructions, so that any other one traps.
    base: "Target | None" = None  # What it adds narrow products to. See extensions.py.

    @property
    def architecture(self) -> str:
        return self.cpu_features[1]

    @property
    def runs_here(self) -> bool:
        return not missing_features(self.cpu_features)

    @property
    def is_macos(self) -> bool:
        return "darwin" in self.cpu_features

    @property
    def panel(self) -> int:
        """The columns of one packed weight panel."""
        return self.lanes * self.tile_vectors

    def has(self, feature: str) -> bool:
        """Whether all of its CPUs have this feature."""
        return feature in self.cpu_features or feature in self.assumed

    def may_have(self, feature: str) -> bool:
        """Whether kernels carry a method for this feature. In C it is `MAY_HAVE_<FEATURE>`."""
        return self.has(feature) or feature in self.traits

    def extend(self, name: str, *features: str, tune: str = "", qemu_cpu: str = "") -> "Target":
        """Return a target with the same vectors that also requires these features."""
        return replace(
            self,
            name=name,
            cpu_features=(*self.cpu_features, *features),
            flags=(*self.flags, f"-mtune={tune}") if tune else self.flags,
            traits=tuple(trait for trait in self.traits if trait not in features),
            qemu_cpu=qemu_cpu,
            base=self.base or self,
        )

    def baseline(self) -> "Target":
        """Return the same platform without any feature, for code that all its CPUs must run."""
        oldest = ("-march=x86-64",) if self.architecture == "x86_64" else ()
        flags = (*self.flags, *oldest)
        return replace(self, cpu_features=self.cpu_features[:2], flags=flags, traits=())


_X86_LINUX = ("-target", "x86_64-linux-gnu")
_ARM_LINUX = ("-target", "aarch64-linux-gnu", "-mcpu=generic", "-mno-outline-atomics")
_ARM_MACOS = ("-target", "arm64-apple-macos11", "-mcpu=apple-m1")
# With them, a loop over 24 channels took four times as long on Zen 4.
_NO_GATHERS = ("-mno-gather", "-mno-scatter")
_V2 = ("linux", "x86_64", "cx16", "popcnt", "ssse3", "sse4_1", "sse4_2")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_ARMV8 = ("linux", "aarch64")
_ARMV8_2 = ("atomics", "asimdhp", "asimddp")

# Three quarters of the registers accumulate: 12 of 16, or 24 of 32. With AVX-512 it is half, since
# paired steps need the rest, and twelve rows' addresses would not fit the integer registers.
_AVX2 = Target("x86-64-v3", _V3, (*_X86_LINUX, "-march=x86-64-v3"), lanes=8, qemu_cpu="Haswell")
_AVX512 = Target(
    "x86-64-v4",
    _V4,
    (*_X86_LINUX, "-march=x86-64-v4", "-mprefer-vector-width=512", *_NO_GATHERS),
    lanes=16,
    tile_rows=8,
    # With narrower vectors, a CPU cannot decode fast enough to gain by its spare adders.
    traits=("spare_adders", "avx512_vnni", "avx512vbmi", *AMX),
)
_AVX512_BF16 = _AVX512.extend("x86-64-v4-bf16", "avx512_vnni", "avx512_bf16")
_NEON = Target("aarch64", _ARMV8, _ARM_LINUX, lanes=4, tile_vectors=4, qemu_cpu="cortex-a53")
_GRAVITON2 = _NEON.extend("graviton2", *_ARMV8_2, tune="neoverse-n1", qemu_cpu="neoverse-n1")
# Debian 12's qemu knows no later Neoverse.
_GRAVITON3 = _GRAVITON2.extend(
    "graviton3", "i8mm", "bf16", tune="neoverse-v1", qemu_cpu="max,sve=off"
)
_APPLE = Target(
    "macos-arm64", ("darwin", "aarch64"), _ARM_MACOS, lanes=4, tile_vectors=4, assumed=_ARMV8_2
)

TARGETS = {
    target.name: target
    for target in [
        Target("x86-64-v2", _V2, (*_X86_LINUX, "-march=x86-64-v2"), lanes=4, qemu_cpu="Nehalem"),
        _AVX2,
        _AVX2.extend("x86-64-v3-vnni", "avx_vnni"),
        _AVX512,
        _AVX512_BF16,
        _AVX512_BF16.extend("x86-64-v4-amx", *AMX),
        _NEON,
        _GRAVITON2,
        _GRAVITON3,
        _GRAVITON3.extend("graviton4", "sve2", tune="neoverse-v2", qemu_cpu="max"),
        _APPLE,
    ]
}


def find_target(name: str) -> Target:
    """Return the target of this name; `host` is the best one that this machine runs."""
    hint = f"Choose one of: host, {', '.join(TARGETS)}."
    if name == "host":
        if not (runnable := [target for target in TARGETS.values() if target.runs_here]):
            raise RequestError("This machine runs none of the targets, so `host` names none.", hint)
        return max(runnable, key=lambda target: len(target.cpu_features))
    if name not in TARGETS:
        raise RequestError(f"There is no target {name!r}.", hint)
    return TARGETS[name]
