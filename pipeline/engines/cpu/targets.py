"""The CPUs that models are compiled for."""

from dataclasses import dataclass

from graphkiln.runtime.cpu import missing_features
from graphkiln.runtime.errors import RequestError


@dataclass(frozen=True)
class Target:
    name: str
    flags: tuple[str, ...]  # Clang's.
    cpu_features: tuple[str, ...]  # With the system and the architecture. Checked at load.
    lanes: int  # Floats in a vector register.
    tile_rows: int  # The GEMM micro-kernel keeps tile_rows x tile_vectors accumulators.
    tile_vectors: int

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

    @property
    def may_dot_bytes(self) -> bool:
        """Whether most of its CPUs have VNNI, which kernels/integer_steps.h then uses."""
        return self.lanes == 16

    @property
    def may_pair_steps(self) -> bool:
        """Whether some of its CPUs take steps in pairs, as kernels/strassen_bands.h describes."""
        return self.lanes == 16

    @property
    def defines(self) -> tuple[str, ...]:
        return (
            f"-DLANES={self.lanes}",
            f"-DTILE_ROWS={self.tile_rows}",
            f"-DTILE_VECTORS={self.tile_vectors}",
        )


_X86_LINUX = ("-target", "x86_64-linux-gnu")
# With them, a loop over 24 channels took four times as long on Zen 4.
_NO_GATHERS = ("-mno-gather", "-mno-scatter")
_V2 = ("linux", "x86_64", "cx16", "popcnt", "ssse3", "sse4_1", "sse4_2")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Three quarters of the registers accumulate: 12 of 16, or 24 of 32. With AVX-512 it is half, since
# paired steps need the rest, and twelve rows' addresses would not fit the integer registers.
TARGETS = {
    target.name: target
    for target in [
        Target(
            "x86-64-v2",
            (*_X86_LINUX, "-march=x86-64-v2"),
            _V2,
            lanes=4,
            tile_rows=6,
            tile_vectors=2,
        ),
        Target(
            "x86-64-v3",
            (*_X86_LINUX, "-march=x86-64-v3"),
            _V3,
            lanes=8,
            tile_rows=6,
            tile_vectors=2,
        ),
        Target(
            "x86-64-v4",
            (*_X86_LINUX, "-march=x86-64-v4", "-mprefer-vector-width=512", *_NO_GATHERS),
            _V4,
            lanes=16,
            tile_rows=8,
            tile_vectors=2,
        ),
        Target(
            "aarch64",
            ("-target", "aarch64-linux-gnu", "-mcpu=generic", "-mno-outline-atomics"),
            ("linux", "aarch64"),
            lanes=4,
            tile_rows=6,
            tile_vectors=4,
        ),
        Target(
            "macos-arm64",
            ("-target", "arm64-apple-macos11", "-mcpu=apple-m1"),
            ("darwin", "aarch64"),
            lanes=4,
            tile_rows=6,
            tile_vectors=4,
        ),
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
