"""Proves that a polynomial is not negative, by replacing its atoms with their bounds."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice

from graphkiln.pipeline.graph.dims.polynomials import (
    Dim,
    Expr,
    Monomial,
    Variable,
    collect,
    low,
    product,
    terms_of,
    total,
)

_PROOF_STEPS = 24
_HEAVIEST_BOUND = 200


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
        if isinstance(bound, int) or bound in seen:
            continue
        if bound.high >= 0 and bound.weight < _HEAVIEST_BOUND:
            seen.add(bound)
            queue.append(_lower_bounds(bound))
    return False


def _lower_bounds(dim: Expr) -> Iterator[Dim]:
    if dim.variables and (extreme := without_variables(dim, upper=False)) != dim:
        yield extreme
    for monomial, factor in dim.terms:
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            if isinstance(atom, Variable) or any(other.low < 0 for other in others):
                continue
            scale = collect([(others, factor)])
            rest = dim - scale * atom
            yield from (rest + floor for floor in atom.floors_of_multiple(scale))


def without_variables(dim: Dim, upper: bool) -> Dim:
    """Bound `dim` by moving the loop variables in its sum to the ends of their ranges."""

    def extreme(monomial: Monomial, factor: int) -> Dim:
        if any(atom.low < 0 for atom in monomial):
            return collect([(monomial, factor)])
        last = upper == (factor > 0)
        ends = [(a.extent - 1) * last if isinstance(a, Variable) else a for a in monomial]
        return product([factor, *ends])

    return total(extreme(*term) for term in terms_of(dim))
