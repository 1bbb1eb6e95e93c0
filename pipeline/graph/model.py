"""Graphs of ONNX-level operators with symbolic shapes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from graphkiln.pipeline.graph.dims import Dim, Shape, Symbol, typical_size
from graphkiln.pipeline.graph.dtypes import DType
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.description import Fusion, Metadata, Placement

OWN_DOMAIN = "graphkiln"
"""The domain of the operators that the compiler itself makes."""


class Arithmetic(IntEnum):
    """How coarsely a node may multiply floats, from the finest. Sums are always in fp32.

    It is a permission: a finer method is used where it is faster, or where the target has no other.
    """

    FP32 = 0
    BF16X3 = 1  # Each operand is two bfloat16 parts, and the product of the small ones is dropped.
    BF16 = 2  # Both operands are rounded to bfloat16.


class Check(NamedTuple):
    """What must hold at run time: `condition` is not negative, or the run fails."""

    condition: Dim
    message: str


@dataclass(frozen=True)
class RawAttribute:
    """A serialised AttributeProto, for a value that is no plain number, text or graph."""

    data: bytes


@dataclass(eq=False)
class Value:
    """A tensor, or an opaque value: a string tensor, a sequence, a tensor of unknown rank...

    An opaque value has no `dtype`, and only the framework engine can touch it.
    """

    name: str
    dtype: DType | None = None
    shape: Shape = ()
    declared: bytes = b""  # A serialised TypeProto: all that is known of an opaque value.
    constant: Weight | None = None
    default: Weight | None = None  # Makes a graph input optional.
    elements: tuple[Dim | None, ...] | None = None  # Of a small integer tensor, where known.
    # For a value that depends on constants alone, but that would have inflated the model if
    # folded: the bytes of those constants.
    derived_from: int | None = None
    host_only: bool = False
    by_reference: bool = False  # A TensorFlow reference: its readers may change it.
    producer: "Node | None" = field(default=None, repr=False)
    # A node appears once for each time that it reads the value. `edit.link` fills both in.
    readers: list["Node"] = field(default_factory=list, repr=False)
    is_output: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_weight(self) -> bool:
        """Whether it may be packed at compile time: dequantizing may make it 4x, and no more."""
        if self.derived_from is None or self.dtype is None:
            return self.constant is not None
        return typical_size(self.shape) * self.dtype.size <= 4 * self.derived_from

    @property
    def is_zero(self) -> bool:
        return self.constant is not None and not self.constant.array().any()

    @classmethod
    def holding(cls, name: str, weight: Weight) -> "Value":
        return cls(name, weight.dtype, weight.shape, constant=weight)


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[Value | None]  # None stands for an optional one left out.
    outputs: list[Value | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""  # Unique in the model.
    domain: str = ""
    version: int = 1  # Of the domain's operator set.
    sources: tuple[str, ...] = ()  # The source model's nodes that this one stands for.
    feeds_kernel: bool = True  # Whether a product or a convolution may depend on it.
    arithmetic: Arithmetic | None = None  # Of a product or a convolution, in a narrow build.

    # Found by shape inference.
    checks: tuple[Check, ...] = ()
    binds: tuple[Symbol, ...] = ()  # The sizes that it finds at run time.
    unsupported: str = ""  # Why it cannot be lowered.
    varying: tuple[tuple[int, int], ...] = ()  # A loop body's inputs and axes that change size.
    only_loops: bool = False  # It lowers to generated loops alone.

    engine: str = ""
    group: str | None = None  # Nodes of one group may share loops. It is named after its first.
    tie: str = ""  # Framework nodes of one tie share a resource, and so a function.

    @property
    def label(self) -> str:
        """The node as a message names it."""
        return f"{self.op} node {(self.sources or [self.name])[0]!r}"

    def input(self, position: int) -> Value:
        """Return an input that the operator requires."""
        value = self.inputs[position]
        assert value is not None
        return value

    def optional_input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def output(self) -> Value:
        value = self.outputs[0]
        assert value is not None
        return value

    @property
    def results(self) -> list[Value]:
        return [value for value in self.outputs if value is not None]

    @property
    def subgraphs(self) -> list["Graph"]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def reads(self) -> list[Value]:
        """The inputs, and then the outer values that its subgraphs read."""
        values = [value for value in self.inputs if value is not None]
        for graph in self.subgraphs:
            values += graph.outer_values()
        return values


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run. Constants are values that no node produces."""

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]

    def outer_values(self) -> list[Value]:
        """Return what this graph reads and does not define, constants included."""
        inner = {*self.inputs, *(value for node in self.nodes for value in node.results)}
        read = [*(value for node in self.nodes for value in node.reads), *self.outputs]
        return [value for value in dict.fromkeys(read) if value not in inner]

    def all_graphs(self) -> Iterator["Graph"]:
        """Yield the nested graphs, innermost first, and then this one."""
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.all_graphs()
        yield self

    def all_nodes(self) -> Iterator[Node]:
        return (node for graph in self.all_graphs() for node in graph.nodes)


@dataclass(eq=False)
class GearGraph:
    """The model at one set of input shapes, and the record of what was decided about it."""

    graph: Graph
    output_names: list[str]  # The values behind them may be replaced, shared or renamed.
    dimensions: list[Symbol] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)
    fusions: list[Fusion] = field(default_factory=list)
    # The ports at which numbers stand for strings or maps: the type of each, and a map's keys.
    coded: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    strings: list[str] = field(default_factory=list)  # By code.


@dataclass(eq=False)
class Program:
    """What one stage hands to the next."""

    source_sha256: str
    format: str  # The source's, whose framework runs the nodes that are not compiled.
    gears: list[GearGraph]
    notes: list[str] = field(default_factory=list)
    metadata: Metadata | None = None
