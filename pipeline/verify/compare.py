"""How far a built model's outputs are from the reference's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOLERANCES = {"fp32": 2e-4, "fp16": 1e-2, "quantised": 3e-2, "bf16": 6e-2, "int8": 1.5e-1}
"""By the source's arithmetic and by the precision asked for; the larger one holds."""


def coarsest(kinds: Iterable[str]) -> str:
    return max(kinds, key=TOLERANCES.__getitem__, default="fp32")


@dataclass(frozen=True)
class Difference:
    error: float  # Relative to the largest finite magnitude expected; infinite if not numeric.
    detail: str = ""  # Completes "Output 'y' ...".


def is_float(array: Any) -> bool:
    return isinstance(array, np.ndarray) and any(
        k in array.dtype.name for k in ("float", "complex")
    )


def difference(got: Any, expected: Any) -> Difference:
    """Compare two values of any ONNX type."""
    if isinstance(expected, Mapping):
        if not isinstance(got, Mapping) or got.keys() != expected.keys():
            return Difference(math.inf, "has other keys than the source's")
        return difference([got[key] for key in expected], list(expected.values()))
    if isinstance(expected, list):
        if not isinstance(got, list) or len(got) != len(expected):
            return Difference(math.inf, f"is not a sequence of {len(expected)}")
        items = map(difference, got, expected)
        return max(items, key=lambda item: item.error, default=Difference(0))
    return _tensor_difference(np.asarray(got), np.asarray(expected))


def _tensor_difference(got: NDArray[Any], expected: NDArray[Any]) -> Difference:
    if got.dtype != expected.dtype and not {got.dtype.kind, expected.dtype.kind} <= set("OU"):
        return Difference(math.inf, f"is {got.dtype}, but the source's is {expected.dtype}")
    if got.shape != expected.shape:
        shapes = list(got.shape), list(expected.shape)
        return Difference(math.inf, "has shape {}, but the source's has {}".format(*shapes))
    if not is_float(expected):
        return _first_unequal(got, expected, got != expected)
    if expected.dtype.itemsize < 4:
        got, expected = got.astype(np.float32), expected.astype(np.float32)
    finite = np.isfinite(got) & np.isfinite(expected)
    if not finite.all():
        same = finite | (got == expected) | (np.isnan(got) & np.isnan(expected))
        if not same.all():
            return _first_unequal(got, expected, ~same)
        got, expected = np.where(finite, got, 0), np.where(finite, expected, 0)
    with np.errstate(over="ignore"):
        gaps = np.abs(got - expected)
    if not gaps.any():
        return Difference(0)
    error = float(gaps.max()) / (float(np.abs(expected).max()) or 1.0)
    return Difference(error, f"is off by {error:.2g}: {_element(got, expected, gaps)}")


def _first_unequal(got: NDArray[Any], expected: NDArray[Any], unequal: Any) -> Difference:
    if not (count := np.count_nonzero(unequal)):
        return Difference(0)
    first = _element(got, expected, unequal)
    return Difference(math.inf, f"differs in {count} of {got.size} elements: {first}")


def _element(got: NDArray[Any], expected: NDArray[Any], scores: Any) -> str:
    index = np.unravel_index(np.argmax(scores), got.shape)
    return f"at {list(map(int, index))} it is {got[index]!s}, and the source's {expected[index]!s}"
