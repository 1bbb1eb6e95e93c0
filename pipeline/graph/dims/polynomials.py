"""Polynomials over atoms, in a normal form, with the range of values that each can take."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from graphkiln.pipeline.graph import dims  # For division, which is built on this module.
from graphkiln.pipeline.graph.terms import Term, walk

_TYPICAL_SIZE = 64  # Stands for a free dimension wherever a heuristic needs a number.

remembered = lru_cache(maxsize=1 << 12)
"""A model's layers repeat, and each is lowered several times: most arithmetic has been done."""


class Expr(Term):
    """A Dim that is not a constant."""

    terms: tuple[tuple[Monomial, int], ...]
    low: int
    high: int
    typical: int

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if other != 0 else self

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if other != 1 else self

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: Dim) -> Dim:
        return dims.floor_divide(self, divisor)

    def __rfloordiv__(self, dividend: int) -> Dim:
        return dims.floor_divide(dividend, self)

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

    def floors_of_multiple(self, scale: Dim) -> Iterable[Dim]:
        """Return expressions that lie below `scale` times this one. `scale` has a single term."""
        [(_, factor)] = terms_of(scale)
        return (scale * bound for bound in self.bounds(upper=factor < 0))


class Symbol(Atom):
    """`Symbol(name, low, high)`: a number known at run time."""

    @property
    def name(self) -> str:
        return str(self.args[0])

    def measure(self) -> tuple[int, int, int]:
        _, least, most = self.args
        return least, most, typical_within(least, most)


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


def total(dims: Iterable[Dim]) -> Dim:
    return collect([term for dim in dims for term in terms_of(dim)])


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def low(dim: Dim) -> int:
    return dim if isinstance(dim, int) else dim.low


def high(dim: Dim) -> int:
    return dim if isinstance(dim, int) else dim.high


def typical(dim: Dim) -> int:
    """Return a plausible value, for heuristics only."""
    return dim if isinstance(dim, int) else dim.typical


def typical_within(least: int, most: int | None) -> int:
    """Return the value that stands for a free dimension of this range."""
    size = max(_TYPICAL_SIZE, least)
    return size if most is None else min(size, most)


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


@remembered
def coefficient(dim: Dim, variable: Variable) -> Dim | None:
    """Return how much `dim` grows per step of `variable`, or None if that varies."""
    found = []
    for monomial, factor in terms_of(dim):
        if any(variable in atom.variables for atom in monomial):
            rest = _without(monomial, (variable,))
            if rest is None or any(atom.variables for atom in rest):
                return None
            found.append((rest, factor))
    return collect(found)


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


def divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Return q and r with a == q * b + r, taking out the terms that b's leading term divides."""
    leading, scale = terms_of(b)[-1]
    quotient: Dim = 0
    while scale != 0:
        step = collect(
            (rest, factor // scale)
            for monomial, factor in terms_of(a)
            if (rest := _without(monomial, leading)) is not None
            and (factor % scale == 0 or not monomial)
        )
        if step == 0:
            break
        quotient, a = quotient + step, a - step * b
    return quotient, a


@remembered
def _add(a: Expr, b: Dim) -> Dim:
    return collect([*a.terms, *terms_of(b)])


@remembered
def _multiply(a: Expr, b: Dim) -> Dim:
    return collect(
        (_sorted(left + right), m * n) for left, m in a.terms for right, n in terms_of(b)
    )


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _sorted(atoms: Monomial) -> Monomial:
    return atoms if len(atoms) < 2 else tuple(sorted(atoms, key=lambda atom: atom.digest))


def collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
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
