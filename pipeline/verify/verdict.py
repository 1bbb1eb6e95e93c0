"""What verification found. A mismatch is no verdict: it raises `VerificationError`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    verified: bool
    reason: str = ""  # Why the model could not be checked.
    error: float | None = None  # The largest, relative to its output's largest magnitude.
    tolerance: float | None = None  # The largest of the outputs'.
    cases: tuple[str, ...] = ()  # The input shapes that were compared.
    emulated: bool = False
    measured_on: str = ""  # Such as "16 rows of the data and 9 generated cases".

    def __str__(self) -> str:
        if not self.verified:
            return f"unverified: {self.reason}"
        count = f"{len(self.cases)} case{'' if len(self.cases) == 1 else 's'}"
        where = " under qemu-user" if self.emulated else ""
        return f"verified on {count}{where}: error {self.error:.1e}, tolerance {self.tolerance:g}"
