"""How a fusion rule is written. A rule decides and explains; only the driver edits the graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.runtime.description import NATIVE

LARGE_SHIFT = 1024
"""Adding a number so many times larger rounds a value, which models do on purpose: (x + c) - c.

Such an addition may be neither moved nor merged with another.
"""


@dataclass(frozen=True)
class Fuse:
    """Make `outputs` with one node, of an operator that is lowered in the compiler's own domain.

    `covers` are the nodes that it stands for, in the order in which they run; `outputs` defaults
    to those of the last. A covered node that something else still reads stays as well.
    """

    op: str
    covers: Sequence[Node]
    inputs: Sequence[Value | None]
    attributes: dict[str, Any] = field(default_factory=dict)  # Numbers, text, Dims and lists.
    outputs: Sequence[Value] = ()


@dataclass(frozen=True)
class Refuse:
    """The pattern is there, but fusing it would be wrong or would not pay."""

    reason: str


# ONNX Runtime has these under ONNX's names, with the same meaning and more types.
_ALIASES = {f"com.microsoft.{op}": op for op in ("QuantizeLinear", "DequantizeLinear")}

Decide = Callable[[Node], Fuse | Refuse | None]
D = TypeVar("D", bound=Decide)


@dataclass(frozen=True)
class Rule:
    name: str
    about: str
    roots: tuple[str, ...] = ()
    decide: Decide | None = None  # None for a pass of the stage itself.
    order: int = 0


RULES = {
    rule.name: rule
    for rule in [
        Rule("loop_chains", "Let pointwise, view and reduction nodes share loops."),
        Rule("framework_clusters", "Make each run of framework nodes one function."),
    ]
}


def fusion(*, root: str | Sequence[str], order: int = 0) -> Callable[[D], D]:
    """Register a rule under its function's name, to be tried on each native node of these ops.

    An op outside ONNX's own domain is named with its domain, as in `com.microsoft.FastGelu`.
    Each rule sees the whole graph in turn, those of lower `order` first.
    """

    def register(decide: D) -> D:
        roots = (root,) if isinstance(root, str) else tuple(root)
        about = (decide.__doc__ or "").partition("\n")[0]
        RULES[decide.__name__] = Rule(decide.__name__, about, roots, decide, order)
        return decide

    return register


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


def scalar_constant(value: Value | None) -> float | None:
    """Return a constant's one element. Mind that its rank can still broadcast a result."""
    weight = value.constant if value else None
    return float(weight.array().item()) if weight and weight.size == 1 else None


def is_large_shift(term: Value) -> bool:
    weight = term.constant
    return weight is not None and bool(abs(weight.array()).max(initial=0) >= LARGE_SHIFT)
