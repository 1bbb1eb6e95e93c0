"""The Python side of kernels/epilogue.h."""

from dataclasses import dataclass
from enum import IntEnum


class Activation(IntEnum):
    """Numbered like `kiln_activation`, whose comments say what alpha and beta mean to each."""

    IDENTITY = 0
    RELU = 1
    CLIP = 2
    LEAKY_RELU = 3
    HARD_SIGMOID = 4
    HARD_SWISH = 5
    SIGMOID = 6
    SILU = 7
    TANH = 8
    GELU = 9
    GELU_TANH = 10
    PRECISE_GELU = 11


@dataclass(frozen=True)
class Epilogue:
    """The scalar fields of `kiln_epilogue`; the bias and the residual are operands."""

    activation: Activation = Activation.IDENTITY
    alpha: float = 0.0
    beta: float = 0.0
    scale: float = 0.0  # 0 stands for neither scale nor shift.
    shift: float = 0.0
    residual_is_late: bool = False

    def fields(self) -> dict[str, int | float]:
        """Return the fields that are not zero, by their names in C."""
        return {
            name: value if isinstance(value, float) else int(value)
            for name, value in vars(self).items()
            if value
        }
