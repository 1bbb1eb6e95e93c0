"""What a product or a convolution may do to its sums before it stores them."""

from dataclasses import dataclass
from enum import IntEnum


class Activation(IntEnum):
    """C's `kiln_activation` is made from this. Those up to CLIP are only clamps."""

    IDENTITY = 0
    RELU = 1
    CLIP = 2  # Between alpha and beta.
    LEAKY_RELU = 3  # The slope is alpha.
    HARD_SIGMOID = 4  # alpha * x + beta, between 0 and 1.
    HARD_SWISH = 5  # x times its hard sigmoid.
    SIGMOID = 6
    SILU = 7  # x * sigmoid(alpha * x).
    TANH = 8
    GELU = 9
    GELU_TANH = 10
    PRECISE_GELU = 11  # Slower, for results that will be rounded to integers.


@dataclass(frozen=True)
class Epilogue:
    """An activation, then a scale and a shift. A late residual is added after them."""

    activation: Activation = Activation.IDENTITY
    alpha: float = 0.0
    beta: float = 0.0
    scale: float = 0.0  # 0 stands for neither scale nor shift.
    shift: float = 0.0
    residual_is_late: bool = False


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Codes:
    """A result that is rounded to bytes."""

    signed: int
    zero_point: int
    least: int  # Like `most`, before the zero point is added.
    most: int

    @classmethod
    def of(cls, signed: bool, zero_point: int) -> "Codes":
        least = -128 * signed - zero_point
        return cls(int(signed), zero_point, least, least + 255)
