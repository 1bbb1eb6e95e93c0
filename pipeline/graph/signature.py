"""A source model's inputs and outputs as it declares them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from graphkiln.runtime.description import Metadata

DeclaredShape = tuple[int | str | None, ...]
"""Each dimension is a size, the name of a free dimension, or None for a free one with no name."""

Bounds = tuple[int, int | None]
"""The least and the greatest size of a free dimension."""


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: str  # As in `Port.dtype`.
    shape: DeclaredShape | None  # None when the rank is not declared, or for no tensor.
    optional: bool = False  # An input that has an initializer.


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]
    tensors: frozenset[str]  # What may be chosen as an output.
    nodes: frozenset[str]  # What may be pinned.
    results: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # By node.
    ops: Mapping[str, str] = field(default_factory=dict)  # By node, in subgraphs and functions too.
    notes: tuple[str, ...] = ()  # What the user should know of how it was arrived at.
    metadata: Metadata | None = None
    ranges: Mapping[str, Bounds] = field(default_factory=dict)  # Those that it was traced for.
