"""What the nodes of a graph or a function stand for, as far as the import has come."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from graphkiln.pipeline.formats.tensorflow.dataflow import Dataflow, node_of
from graphkiln.pipeline.formats.tensorflow.protos import Message
from graphkiln.pipeline.formats.tensorflow.tensors import AGAIN
from graphkiln.pipeline.graph import limits
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.runtime.errors import ModelError

Tokens = tuple[Value, ...]


@dataclass(frozen=True)
class Bound:
    """A node's outputs, and the tokens and flags of the nodes that must have run before them."""

    outputs: Sequence[Value | None]  # None is never computed, as the dead side of a Switch.
    after: Tokens = ()
    arguments: Sequence[str] = ()  # The argument that each output belongs to, if they differ.


@dataclass(frozen=True)
class Scope:
    flow: Dataflow
    nodes: list[Node] = field(default_factory=list)
    bound: ChainMap[str, Bound] = field(default_factory=ChainMap)
    prefix: str = ""
    depth: int = 0
    attributes: Mapping[str, Message] = field(default_factory=dict)  # Of the function's caller.
    start: Tokens = ()  # What all its nodes wait for.
    decided: frozenset[str] = frozenset()  # The predicates whose branches it lies in.

    def inner(self, predicate: str = "") -> "Scope":
        """Open a subgraph among the same NodeDefs."""
        depth, decided = limits.check_depth(self.depth + 1), self.decided | {predicate}
        return replace(self, nodes=[], bound=self.bound.new_child(), depth=depth, decided=decided)

    def value(self, edge: str) -> Value:
        name, *place = edge.split(":")
        bound = self.bound[name]
        position = int(place[-1]) if place and place[-1].isdecimal() else 0
        if place[1:] and place[0] in bound.arguments:
            position += bound.arguments.index(place[0])
        if position >= len(bound.outputs):
            raise ModelError(f"The graph reads {edge!r}, which that node does not make.", AGAIN)
        if (value := bound.outputs[position]) is None:
            raise ModelError(
                f"The graph reads {edge!r}, which is never computed: it is the side that a "
                "constant Switch does not take, or the signature feeds other results of its node.",
                hint="Choose outputs that the model computes.",
            )
        return value

    def values(self, edges: Iterable[str]) -> list[Value]:
        return [self.value(edge) for edge in edges if not edge.startswith("^")]

    def after(self, edges: Iterable[str]) -> Tokens:
        return joined([self.start, *(self.bound[node_of(edge)].after for edge in edges)])


def joined(groups: Iterable[Iterable[Value]]) -> Tokens:
    return tuple(dict.fromkeys(token for group in groups for token in group))
