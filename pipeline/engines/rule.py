"""How a fusion rule is written. A rule decides and explains; only the stage edits the graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from graphkiln.pipeline.engines.fused import Fused
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.runtime.description import NATIVE


@dataclass(frozen=True)
class Fuse:
    """Make `outputs` with one node, of this operator.

    `covers` are the nodes that it stands for, in the order in which they run; `outputs` defaults
    to those of the last. A covered node that something else still reads stays as well.
    """

    operator: Fused[Value]
    covers: Sequence[Node]
    outputs: Sequence[Value] = ()


@dataclass(frozen=True)
class Rewrite:
    """Make some values with other standard nodes, which the same rule is then tried on.

    `nodes` are in the order in which they run, and their new values have types and shapes.
    """

    nodes: Sequence[Node]
    covers: Sequence[Node]


@dataclass(frozen=True)
class Refuse:
    """The pattern is there, but fusing it would be wrong or would not pay."""

    reason: str


# ONNX Runtime has these under ONNX's names, with the same meaning and more types.
_ALIASES = {f"com.microsoft.{op}": op for op in ("QuantizeLinear", "DequantizeLinear")}

Decide = Callable[[Node], Fuse | Rewrite | Refuse | None]


@dataclass(frozen=True)
class Rule:
    name: str  # Users know it, from the option `fusions` and from `inspect`.
    roots: tuple[str, ...]
    decide: Decide


def fusion(*roots: str) -> Callable[[Decide], Rule]:
    """Make a function the rule of its name, to be tried on each native node of these ops."""
    return lambda decide: Rule(decide.__name__, roots, decide)


def is_op(node: Node, *ops: str) -> bool:
    """Tell whether a node is native and of one of these ops, as `Add` or `com.example.Add`."""
    name = f"{node.domain}.{node.op}" if node.domain else node.op
    return node.engine == NATIVE and _ALIASES.get(name, name) in ops


def producer(value: Value | None, *ops: str) -> Node | None:
    """Return the native node that makes a value, if it is of one of these ops."""
    node = value.producer if value else None
    return node if node and is_op(node, *ops) else None


def only_reader(value: Value, *ops: str) -> Node | None:
    """Return the native node that alone reads a value, if it is of one of these ops."""
    node = data_readers(value)[0] if has_one_reader(value) else None
    return node if node and is_op(node, *ops) else None


def data_readers(value: Value) -> list[Node]:
    """Return the distinct nodes that read a value's elements; Shape and Size need none of them."""
    readers = dict.fromkeys(value.readers)
    return [node for node in readers if node.domain or node.op not in ("Shape", "Size")]


def has_one_reader(value: Value) -> bool:
    return len(data_readers(value)) == 1 and not value.is_output


def needed_elsewhere(values: Iterable[Value], nodes: Sequence[Node]) -> bool:
    """Tell whether anything but these nodes needs one of the values."""
    return any(value.is_output or set(data_readers(value)) - set(nodes) for value in values)


def scalar_constant(value: Value | None) -> float | None:
    """Return a constant's one element. Mind that its rank can still broadcast a result."""
    weight = value.constant if value else None
    return float(weight.array().item()) if weight and weight.size == 1 else None
