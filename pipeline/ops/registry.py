"""The table of lowerings, by operator and opset."""

import math
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cache
from importlib import import_module
from inspect import signature
from typing import Any, Protocol, TypeVar

from graphkiln.pipeline import ops
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.graph.model import Graph

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Tensor | Sequence[Tensor | None]]
    since: int
    widens: bool
    keywords: frozenset[str]
    required: frozenset[str]
    most_inputs: float
    takes_any_keyword: bool
    groups: dict[str, Any]  # The keywords that gather attributes, and their dataclasses.


class Subgraph(Protocol):
    """What a lowering receives for a graph attribute."""

    graph: Graph
    varying: set[tuple[int, int]]  # The inputs and axes whose sizes change between iterations.

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Lower the graph here. It may be called once."""


class SizesVary(Exception):
    """Asks for a loop to be lowered again, with more inputs and axes counted as varying."""

    def __init__(self, varying: set[tuple[int, int]]) -> None:
        self.varying = varying


_LOWERINGS: dict[tuple[str, str], list[Lowering]] = defaultdict(list)


def lowering(*names: str, since: int = 1, domain: str = "", widen: bool = True) -> Callable[[F], F]:
    """Register a function as the meaning of operators, from one opset until another takes over.

    Inputs are positional, with None for one left out. Attributes are keywords with the
    specification's defaults; a node with any other attribute or input is declined. The keyword
    `output_count`, if there is one, receives the number of the node's outputs. A keyword whose type
    is a dataclass gathers the attributes that its fields name. One that `partial` sets is fixed.

    With `widen`, narrow floats arrive as float32, and results are rounded to the node's types.
    """

    def register(function: F) -> F:
        parameters = signature(function).parameters.values()
        keywords = [p for p in parameters if p.kind == p.KEYWORD_ONLY]
        variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        most_inputs = math.inf if variadic else len(parameters) - len(keywords)
        any_keyword = any(p.kind == p.VAR_KEYWORD for p in parameters)
        groups: dict[str, Any] = {
            p.name: p.annotation for p in keywords if is_dataclass(p.annotation)
        }
        keywords += [p for each in groups.values() for p in signature(each).parameters.values()]
        known = frozenset(p.name for p in keywords) - {*groups, *getattr(function, "keywords", ())}
        required = known & {p.name for p in keywords if p.default is p.empty}
        entry = Lowering(function, since, widen, known, required, most_inputs, any_keyword, groups)
        for name in names:
            _LOWERINGS[domain, name].append(entry)
        return function

    return register


def require_choice(what: str, value: object, choices: Container[object]) -> None:
    if value not in choices:
        raise Invalid(f"there is no {what} {value!r}")


def find_lowering(domain: str, op: str, version: int) -> Lowering | None:
    entries = [entry for entry in all_lowerings().get((domain, op), ()) if entry.since <= version]
    return max(entries, key=lambda entry: entry.since, default=None)


@cache
def all_lowerings() -> dict[tuple[str, str], list[Lowering]]:
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        import_module(module.name)
    return _LOWERINGS
