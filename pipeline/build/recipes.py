"""Names each constant by all that decides its bytes, without computing them.

Gears and variants of a model differ in their shapes, but mostly pack the same weights in the same
way. Such constants have one recipe, and are packed once.
"""

import hashlib
from dataclasses import fields
from typing import Any

import numpy as np

from graphkiln.pipeline.codegen.ir.evaluate import in_order
from graphkiln.pipeline.codegen.ir.packed import Packed
from graphkiln.pipeline.codegen.ir.tensor import Assembly, Map, Reduction, Stored, Tensor
from graphkiln.pipeline.graph.dtypes import DType
from graphkiln.pipeline.graph.terms import Term, walk
from graphkiln.pipeline.graph.weights import Weight

Recipe = str
"""A SHA-256 in hexadecimal. It means the same in every process of one compiler."""


class Recipes:
    def __init__(self) -> None:
        self._known: dict[Tensor, Recipe] = {}

    def of(self, item: Tensor | Weight) -> Recipe:
        if isinstance(item, Weight):
            content = item.key or hashlib.sha256(item.data).hexdigest()
            return _digest([item.dtype, item.shape, content, item.offset])
        if item not in self._known:
            for tensor in in_order(item, skip=self._known):
                self._known[tensor] = _digest(self._spell(_definition(tensor), tensor))
        return self._known[item]

    def _spell(self, item: Any, owner: Tensor) -> Any:
        """Return plain data that stands for a part of the owner's definition."""
        if isinstance(item, list | tuple):
            return [self._spell(part, owner) for part in item]
        if isinstance(item, Term):
            numbers = {term: number for number, term in enumerate(walk([item]))}
            return [self._spell_term(term, numbers, owner) for term in numbers]
        if isinstance(item, Tensor | Weight):
            return "itself" if item is owner else self.of(item)
        if item is None or isinstance(item, int | float | str | bytes | np.generic | DType):
            return item
        return [
            type(item).__name__,
            *(self._spell(getattr(item, f.name), owner) for f in fields(item)),
        ]

    def _spell_term(self, term: Term, numbers: dict[Term, int], owner: Tensor) -> list[Any]:
        def part(item: Any) -> Any:
            if isinstance(item, tuple):
                return [*map(part, item)]
            if isinstance(item, Term) and item in numbers:
                return {"term": numbers[item]}
            return self._spell(item, owner)

        return [type(term).__name__, *map(part, term.args)]


def _definition(tensor: Tensor) -> list[Any]:
    """Return all that `evaluate` makes a tensor's elements from."""
    how: list[Any]
    match tensor:
        case Stored():
            how = ["stored", tensor.weight]
        case Packed(packing=packing):
            function = f"{packing.function.__module__}.{packing.function.__qualname__}"
            how = ["packed", function, tensor.name, packing.arguments]
        case Map():
            how = ["map", tensor.expressions()]
        case Reduction():
            how = ["reduction", tensor.op, tensor.inner, tensor.body]
        case Assembly():
            how = ["assembly", tensor.writes]
        case _:  # It cannot be computed now, so only an empty tensor can depend on it.
            how = ["unknown"]
    return [tensor.dtype, tensor.shape, *how]


def _digest(data: Any) -> Recipe:
    return hashlib.sha256(repr(data).encode()).hexdigest()
