"""The CPUs that models are compiled for."""

from dataclasses import dataclass

from graphkiln.runtime.errors import RequestError


@dataclass(frozen=True)
class Target:
    name: str
    flags: tuple[str, ...]  # Clang's.
    cpu_features: tuple[str, ...]  # Checked at load.
    lanes: int  # Floats in a vector register.
    tile_rows: int  # The GEMM micro-kernel keeps tile_rows x tile_vectors accumulators.
    tile_vectors: int

    @property
    def panel(self) -> int:
        """The columns of one packed weight panel."""
        return self.lanes * self.tile_vectors

    @property
    def defines(self) -> tuple[str, ...]:
        return (
            f"-DLANES={self.lanes}",
            f"-DTILE_ROWS={self.tile_rows}",
            f"-DTILE_VECTORS={self.tile_vectors}",
        )


TARGETS = {
    target.name: target
    for target in [
        Target(
            "x86-64-v3",
            ("-target", "x86_64-linux-gnu", "-march=x86-64-v3"),
            ("avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"),
            lanes=8,
            tile_rows=6,
            tile_vectors=2,
        ),
    ]
}


def find_target(name: str) -> Target:
    """Return the target of this name; `host` is the best one that this machine runs."""
    if name == "host":
        return TARGETS["x86-64-v3"]
    if name not in TARGETS:
        raise RequestError(
            f"There is no target {name!r}.", hint=f"Choose host or one of: {', '.join(TARGETS)}."
        )
    return TARGETS[name]
