"""What polynomial arithmetic cannot express: division, extremes, conditions and broadcasting."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from graphkiln.pipeline.graph.dims.polynomials import (
    Atom,
    Dim,
    divide,
    high,
    low,
    remembered,
    terms_of,
    typical,
)
from graphkiln.pipeline.graph.dims.proofs import proves, without_variables


class FloorDiv(Atom):
    """Division, rounding down, by a divisor that is positive whenever the result matters."""

    def measure(self) -> tuple[int, int, int]:
        a, b = self.args
        ends = [x // max(y, 1) for x in (low(a), high(a)) for y in (low(b), high(b))]
        return min(ends), max(ends), typical(a) // max(typical(b), 1)

    def bounds(self, upper: bool) -> Iterable[Dim]:
        a, b = self.args
        if self.variables:
            extreme = without_variables(a if upper else -a, upper=True)
            return [(extreme if upper else -extreme) // b] if extreme != a else []
        return [a] if upper and low(a) >= 0 else []

    def floors_of_multiple(self, scale: Dim) -> Iterator[Dim]:
        a, b = self.args
        [(_, factor)], (times, left) = terms_of(scale), divide(scale, b)
        if left == 0:  # b * (a // b) lies from a - b + 1 to a.
            yield times * (a if factor < 0 else a - b + 1)
        yield from super().floors_of_multiple(scale)

    @classmethod
    def simplified(cls, *args: Any) -> Dim:
        return floor_divide(*args)


class Min(Atom):
    def measure(self) -> tuple[int, int, int]:
        return min(map(low, self.args)), min(map(high, self.args)), min(map(typical, self.args))

    def bounds(self, upper: bool) -> Iterable[Dim]:
        return self.args if upper else ()

    @classmethod
    def simplified(cls, *args: Any) -> Dim:
        a: Dim = args[0]
        b: Dim = args[1]
        return a if proves(b - a) else b if proves(a - b) else cls(*_ordered(args))


class Max(Atom):
    def measure(self) -> tuple[int, int, int]:
        return max(map(low, self.args)), max(map(high, self.args)), max(map(typical, self.args))

    def bounds(self, upper: bool) -> Iterable[Dim]:
        return () if upper else self.args

    @classmethod
    def simplified(cls, *args: Any) -> Dim:
        a: Dim = args[0]
        b: Dim = args[1]
        return a if proves(a - b) else b if proves(b - a) else cls(*_ordered(args))


class Holds(Atom):
    """1 where a condition holds, else 0."""

    def measure(self) -> tuple[int, int, int]:
        return 0, 1, int(typical(self.args[0]) >= 0)

    @classmethod
    def simplified(cls, *args: Any) -> Dim:
        return 1 if proves(args[0]) else 0 if proves(-1 - args[0]) else cls(*args)


class Broadcast(Atom):
    """The size that several sizes broadcast to: the one that is not 1."""

    def measure(self) -> tuple[int, int, int]:
        return min(map(low, self.args)), max(map(high, self.args)), max(map(typical, self.args))

    @classmethod
    def simplified(cls, *args: Any) -> Dim:
        flat = [part for a in args for part in (a.args if isinstance(a, Broadcast) else [a])]
        sizes = _ordered(dict.fromkeys(size for size in flat if size != 1))
        sizes = [size for size in sizes if not any(_yields_to(size, s) for s in sizes)]
        decided = [size for size in sizes if low(size) > 1 or size == 0]
        return decided[0] if decided else cls(*sizes) if len(sizes) > 1 else (*sizes, 1)[0]


def _yields_to(size: Dim, other: Dim) -> bool:
    """Tell whether `other` decides what the two broadcast to, if they broadcast at all."""
    if isinstance(size, Min):  # `min(n, other)` is 1 only if `other` is, or if n is.
        return size.args[1] is other and low(size.args[0]) >= 1
    # It differs from `other` only where that is 0, as after a Reshape in which 0 copies a size.
    if isinstance(other, int) or size == other or low(other) < 0:
        return False
    return all(Holds(-other) in monomial for monomial, _ in terms_of(size - other))


@remembered
def floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int) and (isinstance(a, int) or b <= 1):
        return a // b if b > 1 else a if b == 1 else 0
    quotient, rest = divide(a, b)
    if rest == 0 or (proves(rest) and proves(b - 1 - rest)):
        return quotient
    if rest == -1:
        return quotient - 1
    if len(terms_of(b)) > 1:
        return FloorDiv(a, b)
    return quotient + (_divide_by_constant(rest, b) if isinstance(b, int) else FloorDiv(rest, b))


def minimum(a: Dim, b: Dim) -> Dim:
    return Min.simplified(a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return Max.simplified(a, b)


def clamp(value: Dim, least: Dim, most: Dim) -> Dim:
    return minimum(maximum(value, least), most)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def holds(condition: Dim) -> Dim:
    return Holds.simplified(condition)


def equals(a: Dim, b: Dim) -> Dim:
    """Return 1 where the two are equal, else 0."""
    return holds(a - b) * holds(b - a)


def choose(flag: Dim, when_one: Dim, when_zero: Dim) -> Dim:
    return flag * (when_one - when_zero) + when_zero


def _divide_by_constant(a: Dim, b: int) -> Dim:
    for monomial, factor in terms_of(a):
        if factor == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], FloorDiv):
            dividend, divisor = inner.args
            if isinstance(a - inner, int) and isinstance(divisor, int):
                return floor_divide(dividend + (a - inner) * divisor, divisor * b)
    # (g * q + r) // (g * n) is q // n when r lies below g.
    for common in sorted({math.gcd(factor, b) for _, factor in terms_of(a)} - {1, b}, reverse=True):
        quotient, rest = divide(a, common)
        if proves(rest) and proves(common - 1 - rest):
            return quotient // (b // common)
    return FloorDiv(a, b)


def _ordered(dims: Iterable[Dim]) -> list[Dim]:
    return sorted(dims, key=lambda dim: (0, dim) if isinstance(dim, int) else (1, dim.digest))
