"""Symbolic integers, for shapes and for loop indices alike.

A `Dim` is a Python int or a polynomial over atoms, kept in a normal form. There is no remainder
atom: `a % b` is `a - b * (a // b)`, so that splitting an index and joining it again cancels.
A condition is a Dim too, and holds when it is not negative.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from graphkiln.pipeline.graph.terms import Term, walk

MAX_SIZE = 2**31 - 1
"""The most that a free dimension may be."""

_PROOF_STEPS = 24
_TYPICAL_SIZE = 64  # Stands for a free dimension wherever a heuristic needs a number.


class Expr(Term):
    """A Dim that is not a constant."""

    terms: tuple[tuple[Monomial, int], ...]
    low: int
    high: int
    typical: int

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms, *terms_of(other)]) if other != 0 else self

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        if isinstance(other, int):
            return _collect([(monomial, factor * other) for monomial, factor in self.terms])
        return _collect(
            (_sorted(left + right), a * b) for left, a in self.terms for right, b in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: Dim) -> Dim:
        return FloorDiv.simplified(self, divisor)

    def __rfloordiv__(self, dividend: int) -> Dim:
        return FloorDiv.simplified(dividend, self)

    def __mod__(self, divisor: Dim) -> Dim:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: int) -> Dim:
        return dividend - dividend // self * self

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is not known at compile time")

    def __repr__(self) -> str:
        return describe(self)


Dim = int | Expr
Shape = tuple[Dim, ...]
Monomial = tuple["Atom", ...]


class Sum(Expr):
    def find_children(self) -> tuple[Term, ...]:
        return tuple([atom for monomial, _ in self.args for atom in monomial])

    def derive(self) -> None:
        self.terms = self.args
        self.low = self.high = self.typical = 0
        for monomial, factor in self.terms:
            least = most = typical = factor
            for atom in monomial:
                ends = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
                least, most, typical = min(ends), max(ends), typical * atom.typical
            self.low += least
            self.high += most
            self.typical += typical

    def rebuild(self, change: Callable[[Any], Any]) -> Dim:
        return total(product([factor, *map(change, monomial)]) for monomial, factor in self.terms)


class Atom(Expr):
    """A factor that polynomial arithmetic cannot look into."""

    def derive(self) -> None:
        self.terms = (((self,), 1),)
        self.low, self.high, self.typical = self.measure()

    def measure(self) -> tuple[int, int, int]:
        """Return the least, the greatest and a typical value."""
        raise NotImplementedError

    def bounds(self, upper: bool) -> Iterable[Dim]:
        """Return expressions that are each known to lie above this one, or below."""
        return ()


class Symbol(Atom):
    """`Symbol(name, low, high)`: a number known at run time."""

    @property
    def name(self) -> str:
        return str(self.args[0])

    def measure(self) -> tuple[int, int, int]:
        _, least, most = self.args
        return least, most, min(max(_TYPICAL_SIZE, least), most)


class Variable(Atom):
    """`Variable(number, extent)`: a loop's counter, from 0 to below its extent."""

    extent: Dim

    def measure(self) -> tuple[int, int, int]:
        self.extent = self.args[1]
        self.children, self.variables, self.weight = (), frozenset([self]), 1
        return 0, max(high(self.extent) - 1, 0), 0

    def rebuild(self, change: Callable[[Any], Any]) -> Dim:
        return self

    def bounds(self, upper: bool) -> Iterable[Dim]:
        return [self.extent - 1 if upper else 0]


class FloorDiv(Atom):
    """Division, rounding down, by a divisor that is positive whenever the result matters."""

    def measure(self) -> tuple[int, int, int]:
        a, b = self.args
        ends = [x // max(y, 1) for x in (low(a), high(a)) for y in (low(b), high(b))]
        return min(ends), max(ends), typical(a) // max(typical(b), 1)

    def bounds(self, upper: bool) -> Iterable[Dim]:
        a, b = self.args
        if self.variables:
            extreme = _without_variables(a if upper else -a, upper=True)
            return [(extreme if upper else -extreme) // b] if extreme != a else []
        return [a] if upper and low(a) >= 0 else []

    @classmethod
    def simplified(cls, *args: Any) -> Dim:
        a, b = args
        if isinstance(b, int) and (isinstance(a, int) or b <= 1):
            return int(a // b) if b > 1 else a if b == 1 else 0
        quotient, rest = _divide(a, b)
        if rest == 0 or (proves(rest) and proves(b - 1 - rest)):
            return quotient
        if rest == -1:
            return quotient - 1
        if len(terms_of(b)) > 1:
            return cls(a, b)
        return quotient + (_divide_by_constant(rest, b) if isinstance(b, int) else cls(rest, b))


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
        sizes = [size for size in sizes if not any(_is_cut_from(size, s) for s in sizes)]
        decided = [size for size in sizes if low(size) > 1 or size == 0]
        return decided[0] if decided else cls(*sizes) if len(sizes) > 1 else (*sizes, 1)[0]


def _is_cut_from(size: Dim, other: Dim) -> bool:
    """`min(n, other)` is 1 only if `other` is, or if n is: either way `other` decides."""
    return isinstance(size, Min) and size.args[1] is other and low(size.args[0]) >= 1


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


def total(dims: Iterable[Dim]) -> Dim:
    return _collect([term for dim in dims for term in terms_of(dim)])


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result *= dim
    return result


def low(dim: Dim) -> int:
    return dim if isinstance(dim, int) else dim.low


def high(dim: Dim) -> int:
    return dim if isinstance(dim, int) else dim.high


def typical(dim: Dim) -> int:
    """Return a plausible value, for heuristics only."""
    return dim if isinstance(dim, int) else dim.typical


def typical_size(shape: Iterable[Dim]) -> int:
    return math.prod(dim if isinstance(dim, int) else max(dim.typical, 1) for dim in shape)


def static(dims: Iterable[Dim | None]) -> tuple[int, ...] | None:
    """Return the dims if all are constants."""
    given = tuple(dims)
    numbers = tuple(dim for dim in given if isinstance(dim, int))
    return numbers if len(numbers) == len(given) else None


def terms_of(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), int(dim)),)


def symbols_in(items: Iterable[object]) -> Iterator[Symbol]:
    return (term for term in walk(items) if isinstance(term, Symbol))


def coefficient(dim: Dim, variable: Variable) -> Dim | None:
    """Return how much `dim` grows per step of `variable`, or None if that varies."""
    found = []
    for monomial, factor in terms_of(dim):
        if any(variable in atom.variables for atom in monomial):
            rest = _without(monomial, (variable,))
            if rest is None or any(atom.variables for atom in rest):
                return None
            found.append((rest, factor))
    return _collect(found)


def describe(dim: Dim, depth: int = 4) -> str:
    """Write a Dim for people, eliding what lies deep."""
    if isinstance(dim, int | Symbol):
        return str(dim) if isinstance(dim, int) else dim.name
    if depth == 0:
        return "..."
    if isinstance(dim, Sum):
        parts = [
            "*".join([str(n)] * (n != 1 or not atoms) + [describe(a, depth) for a in atoms])
            for atoms, n in reversed(dim.terms)
        ]
        return " + ".join(parts).replace("+ -", "- ")
    inner = [describe(a, depth - 1) if isinstance(a, int | Expr) else "..." for a in dim.args]
    return f"{type(dim).__name__.lower()}({', '.join(inner)})"


def proves(condition: Dim) -> bool:
    """Tell whether `condition` is certainly not negative. False means only "not proved"."""
    return condition >= 0 if isinstance(condition, int) else _proves(condition)


@lru_cache(maxsize=1 << 14)
def _proves(condition: Expr) -> bool:
    """Search breadth first, within a budget, for a lower bound that is plainly not negative."""
    seen: set[Dim] = set()
    queue: list[Iterable[Dim]] = [[condition]]
    for bound in islice(chain.from_iterable(queue), _PROOF_STEPS):
        if low(bound) >= 0:
            return True
        if isinstance(bound, Expr) and bound.high >= 0 and bound.weight < 200 and bound not in seen:
            seen.add(bound)
            queue.append(_lower_bounds(bound))
    return False


def _lower_bounds(dim: Expr) -> Iterator[Dim]:
    if dim.variables and (extreme := _without_variables(dim, upper=False)) != dim:
        yield extreme
    for monomial, factor in dim.terms:
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            if isinstance(atom, Variable) or any(other.low < 0 for other in others):
                continue
            scale = _collect([(others, factor)])
            rest = dim - scale * atom
            if isinstance(atom, FloorDiv):
                a, b = atom.args
                times, left = _divide(scale, b)
                if left == 0:
                    yield rest + times * (a if factor < 0 else a - b + 1)
            yield from (rest + scale * bound for bound in atom.bounds(upper=factor < 0))


def _without_variables(dim: Dim, upper: bool) -> Dim:
    """Bound `dim` by moving the loop variables in its sum to the ends of their ranges."""

    def extreme(monomial: Monomial, factor: int) -> Dim:
        if any(atom.low < 0 for atom in monomial):
            return _collect([(monomial, factor)])
        last = upper == (factor > 0)
        ends = [(a.extent - 1) * last if isinstance(a, Variable) else a for a in monomial]
        return product([factor, *ends])

    return total(extreme(*term) for term in terms_of(dim))


def _divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Return q and r with a == q * b + r, taking out the terms that b's leading term divides."""
    leading, scale = terms_of(b)[-1]
    quotient: Dim = 0
    while scale != 0:
        step = _collect(
            (rest, factor // scale)
            for monomial, factor in terms_of(a)
            if (rest := _without(monomial, leading)) is not None
            and (factor % scale == 0 or not monomial)
        )
        if step == 0:
            break
        quotient, a = quotient + step, a - step * b
    return quotient, a


def _divide_by_constant(a: Dim, b: int) -> Dim:
    for monomial, factor in terms_of(a):
        if factor == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], FloorDiv):
            dividend, divisor = inner.args
            if isinstance(a - inner, int) and isinstance(divisor, int):
                return FloorDiv.simplified(dividend + (a - inner) * divisor, divisor * b)
    # (g * q + r) // (g * n) is q // n when r lies below g.
    for common in sorted({math.gcd(factor, b) for _, factor in terms_of(a)} - {1, b}, reverse=True):
        quotient, rest = _divide(a, common)
        if proves(rest) and proves(common - 1 - rest):
            return quotient // (b // common)
    return FloorDiv(a, b)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _sorted(atoms: Monomial) -> Monomial:
    return atoms if len(atoms) < 2 else tuple(sorted(atoms, key=lambda atom: atom.digest))


def _ordered(dims: Iterable[Dim]) -> list[Dim]:
    return sorted(dims, key=lambda dim: (0, dim) if isinstance(dim, int) else (1, dim.digest))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    """Add up like terms, and sort them by degree, so that the last one leads."""
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    if not kept:
        return 0
    if len(kept) == 1:
        monomial, factor = kept[0]
        if not monomial:
            return factor
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    kept.sort(key=lambda term: (len(term[0]), [atom.digest for atom in reversed(term[0])]))
    return Sum(*kept)
