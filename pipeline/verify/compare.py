"""How far a built model's outputs are from the reference's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tensors = dict[tuple[str, str], NDArray[Any]]
"""By output, and by place in it: "" unless the output is a sequence or a map."""


@dataclass(frozen=True)
class Difference:
    error: float  # Relative to the largest finite magnitude expected; infinite if not numeric.
    detail: str = ""  # Completes "Output 'y' ...".


def is_float(array: Any) -> bool:
    return isinstance(array, np.ndarray) and any(
        k in array.dtype.name for k in ("float", "complex")
    )


def difference(got: Any, expected: Any) -> Difference:
    """Compare two values of any ONNX type, each tensor as a whole."""
    ours, theirs = tensors_of({"": got}), tensors_of({"": expected})
    found = (Gauge(tensor).difference(ours.get(key)) for key, tensor in theirs.items())
    return max(found, key=lambda each: each.error)


def tensors_of(outputs: Mapping[str, Any]) -> Tensors:
    return {
        (name, place): part for name, value in outputs.items() for place, part in _parts(value, "")
    }


def _parts(value: Any, place: str) -> Iterator[tuple[str, NDArray[Any]]]:
    maps = [value] if isinstance(value, Mapping) else value
    if not isinstance(maps, list):
        yield place, np.asarray(value)
    elif all(isinstance(m, Mapping) for m in maps) and len({len(m) for m in maps}) == 1:
        # A classifier gives a map for each row, which makes a table.
        yield f"{place} (its keys)", np.array([sorted(m) for m in maps])
        yield place, np.array([[m[key] for key in sorted(m)] for m in maps])
    else:
        yield f"{place} (its length)", np.array(len(value))
        for index, item in enumerate(value):
            yield from _parts(item, f"{place} (item {index})")


def gaps(got: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.floating]:
    """Return each element's distance. It is infinite for unequal integers and a misplaced NaN."""
    if not is_float(expected):
        return np.where(got == expected, np.float32(0), np.float32(np.inf))
    got, expected = _widened(got), _widened(expected)
    with np.errstate(all="ignore"):
        distances = np.asarray(np.abs(got - expected))
    if (odd := np.isnan(distances)).any():
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        distances[odd] = np.where(same[odd], 0, np.inf)
    return distances


def magnitudes(tensor: NDArray[Any]) -> NDArray[np.floating]:
    """Return the absolute values, with 0 for what is not a finite float."""
    if not is_float(tensor):
        return np.zeros(tensor.shape, np.float32)
    sizes = np.abs(_widened(tensor))
    return np.where(np.isfinite(sizes), sizes, 0)


def _widened(tensor: NDArray[Any]) -> NDArray[Any]:
    return tensor.astype(np.float32) if tensor.dtype.itemsize < 4 else tensor


@dataclass(frozen=True)
class Gauge:
    """Measures errors in one tensor, each row against its own largest magnitude."""

    expected: NDArray[Any]
    rows: int = 1  # The length of axis 0, or 1 to take the tensor as a whole.
    counted: NDArray[np.bool_] | None = None  # Which elements matter. It is broadcast.
    least_scale: float = 0

    def errors(self, got: NDArray[Any] | None, truth: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return the elements' errors as a table of rows, against `truth` if there is one."""
        truth = self.expected if truth is None else truth
        if got is None or not got.shape == truth.shape == self.expected.shape:
            return np.full((self.rows, 1), np.inf)
        with np.errstate(over="ignore"):
            errors: NDArray[Any] = self.table(gaps(got, truth)) / self._scales
        return errors

    def row_errors(self, got: NDArray[Any] | None) -> NDArray[Any]:
        """Return each row's largest error. A tensor of another type or shape is infinitely off."""
        errors: NDArray[Any] = self.errors(None if self.misfit(got) else got).max(1, initial=0)
        return errors

    def table(self, values: NDArray[Any]) -> NDArray[Any]:
        """Arrange one value for each element by row, with 0 where it does not count."""
        kept = values if self.counted is None else np.where(self.counted, values, 0)
        return kept.reshape(self.rows, kept.size // self.rows)

    def misfit(self, got: NDArray[Any] | None) -> str:
        expected = self.expected
        if got is None:
            return "is of another kind than the source's"
        if got.dtype != expected.dtype and not {got.dtype.kind, expected.dtype.kind} <= set("OU"):
            return f"is {got.dtype}, but the source's is {expected.dtype}"
        if got.shape != expected.shape:
            return f"has shape {list(got.shape)}, but the source's has {list(expected.shape)}"
        return ""

    def difference(
        self, got: NDArray[Any] | None, row: int = 0, numbers: Sequence[int] = ()
    ) -> Difference:
        """Describe the worst element of a row. `numbers` are the rows' own, in the user's data."""
        if got is None or self.misfit(got):
            return Difference(math.inf, self.misfit(got))
        errors = self.errors(got)[row]
        if not (error := float(errors.max(initial=0))):
            return Difference(0)
        index = np.unravel_index(row * errors.size + int(errors.argmax()), got.shape)
        place = self.place(index, numbers)
        element = f"at {place} it is {got[index]!s}, and the source's {self.expected[index]!s}"
        if error < math.inf:
            return Difference(error, f"is off by {error:.2g}: {element}")
        count = np.count_nonzero(np.isinf(errors))
        return Difference(error, f"differs in {count} of {errors.size} elements: {element}")

    def place(self, index: Sequence[Any], numbers: Sequence[int]) -> list[int]:
        """Return an index with the row's number in the user's data, if axis 0 has those rows."""
        place = list(map(int, index))
        if place and self.expected.shape[0] == len(numbers):
            place[0] = numbers[place[0]]
        return place

    @cached_property
    def _scales(self) -> NDArray[np.floating]:
        sizes = self.table(magnitudes(self.expected))
        peaks = sizes.max(1, keepdims=True, initial=self.least_scale)
        return np.where(peaks > 0, peaks, 1)


def gauge_rows(expected: NDArray[Any], rows: int, counted: NDArray[np.bool_] | None) -> Gauge:
    """Measure by row if the tensor has one for each row of the inputs."""
    return Gauge(expected, rows if rows and expected.shape[:1] == (rows,) else 1, counted)
