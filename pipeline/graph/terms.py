"""Immutable, interned expression nodes: the base of symbolic dimensions and of the loop IR.

Equal terms are one object, so comparing, hashing and finding common subexpressions are free.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, cast
from weakref import WeakValueDictionary

_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_NO_VARIABLES: frozenset["Term"] = frozenset()


class Term:
    args: tuple[Any, ...]
    children: tuple["Term", ...]
    variables: frozenset["Term"]  # The free loop variables.
    loads: bool  # Whether it reads memory.
    weight: int  # The size of the term, were it written out as a tree.
    _digest = 0

    def __new__(cls, *args: Any) -> Self:
        key = (cls, args)
        term: Self | None = _interned.get(key)
        if term is None:
            term = object.__new__(cls)
            term.args = args
            term.children = children = term.find_children()
            variables, loads, weight = _NO_VARIABLES, False, 1
            for child in children:
                if child.variables:
                    variables = variables | child.variables if variables else child.variables
                loads |= child.loads
                weight += child.weight
            term.variables, term.loads, term.weight = variables, loads, weight
            term.derive()
            term = cast(Self, _interned.setdefault(key, term))
        return term

    @property
    def digest(self) -> int:
        """Orders terms alike in every process, which their addresses would not."""
        if not self._digest:
            for term in walk([self], stop=lambda term: term._digest != 0):
                term._digest = term._digest or _digest((type(term).__name__, *term.args))
        return self._digest

    def find_children(self) -> tuple["Term", ...]:
        return tuple([arg for arg in self.args if isinstance(arg, Term)])

    def derive(self) -> None:
        """Set the attributes that follow from `args`."""

    def rebuild(self, change: Callable[[Any], Any]) -> Any:
        """Return this term with `change` applied to each child, simplified."""
        return self.simplified(*[change(a) if isinstance(a, Term) else a for a in self.args])

    @classmethod
    def simplified(cls, *args: Any) -> Any:
        return cls(*args)


def _digest(items: tuple[Any, ...]) -> int:
    numbers = []
    for item in items:
        if isinstance(item, Term):
            numbers.append(item.digest)
        elif isinstance(item, int):
            numbers.append(2 * item)  # Doubled, as hash(-1) == hash(-2).
        elif isinstance(item, tuple):
            numbers.append(_digest(item))
        elif isinstance(item, str):
            numbers.append(zlib.crc32(item.encode()))
    return hash(tuple(numbers))


def walk(roots: Iterable[object], stop: Callable[[Term], bool] | None = None) -> Iterator[Term]:
    """Yield each term under `roots` once, children first, without entering those that `stop`."""
    seen: set[Term] = set()
    path: list[Term] = []
    pending = [iter([root for root in roots if isinstance(root, Term)])]
    while pending:
        for term in pending[-1]:
            if term in seen:
                continue
            seen.add(term)
            if term.children and not (stop and stop(term)):
                path.append(term)
                pending.append(iter(term.children))
                break
            yield term
        else:
            pending.pop()
            if path:
                yield path.pop()


def substitute(item: Any, values: dict[Any, Any]) -> Any:
    """Replace loop variables, all at once. `values` also collects the results, for reuse."""
    if not isinstance(item, Term) or not item.variables:
        return item
    if item not in values:
        values[item] = item.rebuild(lambda child: substitute(child, values))
    return values[item]


def replace(item: Any, replacements: Mapping[Any, Any]) -> Any:
    """Replace any terms, all at once."""
    results = dict(replacements)
    for term in walk([item], stop=replacements.__contains__):
        if term not in results:
            results[term] = term.rebuild(results.__getitem__)
    return results.get(item, item)
