"""Tables for the activations that multiply x by a gate which goes from 0 to 1: GELU and SiLU.

Such a gate has gate(x) + gate(-x) = 1, so the result is max(x, 0) - |x| gate(-|x|). That tail is
a parabola in each of equal pieces, and 0 in the last. The activation's error is under 1.5e-4 |x|,
far less than bfloat16's rounding of x. With so few steps, it fits in the pass that stores a block.
"""

import math
from collections.abc import Callable

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph.dtypes import FLOAT32, Array
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue

PIECES = c_constant("bf16_finish.h", "GATE_PIECES")


def gate_table(epilogue: Epilogue, target: Target) -> Tensor | None:
    """Return `bf16_gate`, if the activation is gated and ends the epilogue."""
    ends = not (epilogue.scale or epilogue.residual_is_late)
    if not (ends and "avx512f" in target.cpu_features and _tail(epilogue)):
        return None
    return ir.packed(FLOAT32, [3 * PIECES + 1], tabulate, epilogue)


def tabulate(epilogue: Epilogue) -> Array:
    found = _tail(epilogue)
    assert found
    tail, end = found
    width = end / (PIECES - 1)
    table = np.zeros((3, PIECES))
    for piece in range(PIECES - 1):
        # The parabola through Chebyshev's points. The first piece starts at 0, where it is exact.
        reach = width / 2 * math.sqrt(3) / 2
        a, b, c = (
            (piece * width + n * reach for n in (-1, 0, 1)) if piece else (0, reach / 2, reach)
        )
        slope = (tail(b) - tail(a)) / (b - a)
        bend = ((tail(c) - tail(b)) / (c - b) - slope) / (c - a)
        table[:, piece] = tail(a) - slope * a + bend * a * b, slope - bend * (a + b), bend
    return np.append(table, width).astype(np.float32)


def _tail(epilogue: Epilogue) -> tuple[Callable[[float], float], float] | None:
    """Return gate(-t), and a t from which on it is under 1e-6."""
    match epilogue.activation:
        case Activation.GELU:
            return lambda t: math.erfc(t / math.sqrt(2)) / 2, 5.0
        case Activation.GELU_TANH:
            root = math.sqrt(2 / math.pi)
            return lambda t: (1 - math.tanh(root * (t + 0.044715 * t**3))) / 2, 5.0
        case Activation.SILU if 0.1 < epilogue.alpha < 10:
            return lambda t: 1 / (1 + math.exp(epilogue.alpha * t)), 14.2 / epilogue.alpha
    return None
