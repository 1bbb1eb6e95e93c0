"""Inputs that find what noise does not: holes, flat regions, outliers, ties and thresholds.

Each kind is made from an ordinary set of inputs, on which the model has already been compared.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import ml_dtypes
import numpy as np

from graphkiln.pipeline.formats.reference import Arrays, Column, Survey
from graphkiln.pipeline.graph.dtypes import Array
from graphkiln.pipeline.verify.compare import is_float
from graphkiln.pipeline.verify.inputs import Sizes, is_mask, with_choices
from graphkiln.pipeline.verify.judge import Case
from graphkiln.runtime.description import Gear

HardCase = tuple[Arrays, Case]

_NO_DATA = -9999
_OUTLIER = 1e6 / 3
_ELEMENTS_IN_ALL = 1 << 23  # Large inputs get only the first few kinds,
_ELEMENTS_FOR_LANDMARKS = 1 << 12  # and small ones several draws of what the model lists.
_MOST_DRAWS = 32


class HardInputs:
    """An `effort` under 1 makes fewer cases, for a model that runs slowly."""

    def __init__(self, survey: Survey, effort: float = 1) -> None:
        self._budget = int(effort * _ELEMENTS_IN_ALL)
        self._survey = survey
        self._limits = survey.index_limits
        self._rng = np.random.default_rng(0)

    def cases(self, ordinary: Arrays, fixed: Collection[str]) -> Iterator[HardCase]:
        """Yield variations of `ordinary`, the most telling first. `fixed` inputs never change."""
        free = {
            name: value
            for name, value in ordinary.items()
            if isinstance(value, np.ndarray) and value.size and name not in fixed
        }
        elements = sum(value.size for value in free.values()) or 1
        draws = min(max(_ELEMENTS_FOR_LANDMARKS // elements, 1), _MOST_DRAWS)
        cases = self._vary(ordinary, free, draws)
        return islice(cases, max(self._budget // elements, 2))

    def _vary(self, ordinary: Arrays, free: Arrays, draws: int) -> Iterator[HardCase]:
        survey = self._survey
        listed = {column.input for column in survey.categories}
        kept = {*survey.steering, *self._limits, *listed, *filter(is_mask, free)}
        numbers = {n: x for n, x in free.items() if n not in kept and _is_number(x)}
        floats = {name: value for name, value in numbers.items() if is_float(value)}
        integers = {name: value for name, value in numbers.items() if name not in floats}
        ids = {name: value for name, value in free.items() if name in self._limits}
        pictures = {n: x for n, x in free.items() if is_mask(n) and x.ndim > 3}

        def case(kind: str, inputs: Arrays, change: Callable[[str, Array], Any]) -> list[HardCase]:
            changed = {n: np.array(change(n, x), x.dtype, order="C") for n, x in inputs.items()}
            if all(np.array_equal(changed[name], inputs[name]) for name in inputs):
                return []
            is_local = change in (self._no_data, self._outliers)
            return [(ordinary | changed, Case(f"generated inputs with {kind}", is_local=is_local))]

        yield from case("a region of -9999", floats, self._no_data)
        yield from case("a region of zeros", numbers | pictures, lambda _, x: _with_region(x, 0))
        yield from case("constant planes", numbers, lambda _, x: _flat(x))
        yield from case("outliers", floats, self._outliers)
        yield from case("large constant rows", floats, self._large_rows)
        yield from case("equal rows", numbers | ids, lambda _, x: _equal_rows(x))
        yield from case("small whole numbers", numbers, self._whole)
        yield from case("large integers", integers, self._large)
        yield from case("only zeros", numbers | ids, lambda _, x: np.zeros_like(x))
        yield from case("the first and last ids", ids, self._edge_ids)
        for divisor in list(dict.fromkeys(survey.divisors))[:4]:
            yield from case(f"multiples of {divisor:g}", numbers, partial(self._multiples, divisor))
        compared = {column.input for column in survey.thresholds} & numbers.keys()
        words = {name: x for name, x in free.items() if name in listed and x.dtype == object}
        yield from case("unlisted words", words, lambda _, x: np.full(x.shape, "unlisted"))
        marked = {name: value for name, value in free.items() if name in compared | listed}
        for _ in range(draws):
            yield from case("the values that the model lists", marked, self._landmarks)

    def _no_data(self, name: str, x: Array) -> Array:
        return _with_region(x, max(_NO_DATA, -_largest(x))) if x.size > 1 else x

    def _outliers(self, name: str, x: Array) -> Array:
        """One huge feature if the model ignores one in part, or else a few huge elements."""
        size, y = min(_OUTLIER, _largest(x) / 100), x.copy()
        if ignored := [column for column in self._survey.ignored if column.input == name]:
            y[..., ignored[0].position] *= size / 10
        elif x.size > 1:
            y.flat[self._rng.integers(0, x.size, 3)] = size, -size / 7, size / 300
        return y

    def _large_rows(self, name: str, x: Array) -> Array:
        flat = _flat(x).astype(np.float64 if x.dtype.kind != "c" else x.dtype)
        return flat * min(3e3, _largest(x) / 100) if x.size > 1 else x

    def _whole(self, name: str, x: Array) -> Array:
        return self._rng.integers(0 if x.dtype.kind == "u" else -2, 4, x.shape)

    def _large(self, name: str, x: Array) -> Array:
        """Past 2**24 float32 skips integers. A narrower type gets its two ends."""
        if x.dtype.itemsize < 4:
            ends = np.iinfo(x.dtype)
            return self._rng.choice([ends.min, ends.max], x.shape)
        return self._rng.integers(1 << 24, 1 << 25, x.shape)

    def _edge_ids(self, name: str, x: Array) -> Array:
        limit = min(self._limits[name], int(_largest(x)) + 1)
        special = [v for c, vs in self._survey.thresholds.items() if c.input == name for v in vs]
        return self._rng.choice([0, limit - 1, *(v for v in special if 0 <= v < limit)], x.shape)

    def _multiples(self, divisor: float, name: str, x: Array) -> Array:
        return np.asarray(self._rng.integers(0, 4, x.shape) * abs(divisor)).clip(0, _largest(x))

    def _landmarks(self, name: str, x: Array) -> Array:
        choices: dict[Column, Sequence[Any]] = {
            column: near
            for column, values in self._survey.thresholds.items()
            if column.input == name and _is_number(x)
            if (near := _neighbours([values[n] for n in self._rng.integers(0, len(values), 16)], x))
        }
        return with_choices(name, x, {**choices, **self._survey.categories}, self._rng)


def sizes_with_ties(gear: Gear, sizes: Sizes, survey: Survey) -> Iterator[Sizes]:
    """Yield sizes from which a resized pixel falls exactly between two, but not in float32."""
    spatial = {n for port in gear.inputs for n in (port.shape or ())[2:] if isinstance(n, str)}
    free = [dimension for dimension in gear.dimensions if dimension.name in spatial]
    for new in [size for size in dict.fromkeys(survey.resized_to) if size > 1][:2] if free else ():
        low, high = max(1, *(d.low for d in free)), min(d.high or math.inf for d in free)
        olds = range(low, int(min(high, low + 256)) + 1)
        for side in (-1, 1):
            for old in islice((old for old in olds if side in _missed_ties(old, new)), 2):
                yield sizes | {dimension.name: old for dimension in free}


def _missed_ties(old: int, new: int) -> set[int]:
    """Return the sides on which float32 misses the coordinates that are whole or half numbers."""
    halves = np.arange(2 * new)
    halves = halves[halves * old % new == 0]
    rounded = halves.astype(np.float32) / (np.float32(new) / np.float32(old))
    return set(np.sign(rounded - halves * old // new).astype(int).tolist())


def _is_number(x: Array) -> bool:
    return is_float(x) or x.dtype.kind in "iu"


def _largest(x: Array) -> float:
    return float(_limits(x).max)


def _limits(x: Array) -> Any:
    limits: Any = ml_dtypes.finfo if is_float(x) else ml_dtypes.iinfo
    return limits(x.dtype)


def _with_region(x: Array, value: float) -> Array:
    """Fill a block of positions in every channel, with edges that no tile size divides."""
    channels_last = x.ndim > 3 and x.shape[-1] <= 4 < x.shape[-2]
    axes = range(1, x.ndim - 1) if channels_last else range(max(min(2, x.ndim - 1), 0), x.ndim)
    block = [slice(None)] * x.ndim
    for axis in axes:
        start = x.shape[axis] * 2 // 9
        block[axis] = slice(start, start + max(x.shape[axis] * 4 // 9 - 1, 1))
    y = x.copy()
    y[tuple(block)] = value
    return y


def _flat(x: Array) -> Array:
    """Make each plane of a picture constant, or else each row."""
    varying = 2 if x.ndim > 3 else x.ndim - 1
    corner = [slice(None) if axis < varying else slice(1) for axis in range(x.ndim)]
    return np.broadcast_to(x[tuple(corner)], x.shape)


def _equal_rows(x: Array) -> Array:
    return np.broadcast_to(x[(0,) * (x.ndim - 1)], x.shape)


def _neighbours(thresholds: Sequence[float], x: Array) -> list[Any]:
    """Return the thresholds that the input's type can reach, and its values next to them."""
    ends, values = _limits(x), np.unique(np.array(thresholds, np.float64))
    values = values[np.abs(values) < float(ends.max) * 0.99]
    if is_float(x):
        exact = values.astype(x.dtype)
        near = [exact, *(np.nextafter(exact, x.dtype.type(end)) for end in (ends.min, ends.max))]
        # Next to zero lie the subnormals, which a CPU may be set to flush.
        return [value for value in np.concatenate(near) if not 0 < abs(value) < ends.tiny]
    whole = {math.floor(value) + shift for value in values for shift in range(-2, 3)}
    return sorted(value for value in whole if ends.min <= value <= ends.max)
