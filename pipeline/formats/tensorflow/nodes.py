"""How a TensorFlow node lies in a graph until it is translated, or for good if it is not.

Its NodeDef, without name and inputs, is an attribute. The functions of If, Case and While are
subgraphs, which read outer values directly. A control edge is a value too: a token, which follows
the other inputs or outputs. Every stage then keeps its order, as it does that of data.
"""

from collections.abc import Sequence
from typing import Any

from graphkiln.pipeline.formats.tensorflow import protos
from graphkiln.pipeline.formats.tensorflow.protos import Message
from graphkiln.pipeline.formats.tensorflow.tensors import declare
from graphkiln.pipeline.graph.model import Node, Value

DOMAIN = "tensorflow"

_TOKEN = declare("control")


def make_node(
    name: str, definition: Message, inputs: Sequence[Value], outputs: Sequence[Value], **more: Any
) -> Node:
    kept = protos.NodeDef(op=definition.op, attr=definition.attr)
    attributes = {"definition": kept.SerializeToString(deterministic=True), **more}
    return Node(definition.op, [*inputs], [*outputs], attributes, name, DOMAIN, sources=(name,))


def definition_of(node: Node) -> Message:
    return protos.NodeDef.FromString(node.attributes["definition"])


def make_token(node: str) -> Value:
    return Value(f"^{node}", declared=_TOKEN)


def is_token(value: Value | None) -> bool:
    return value is not None and value.declared == _TOKEN


def data(values: Sequence[Value | None]) -> list[Value]:
    return [value for value in values if value is not None and not is_token(value)]


def tokens(values: Sequence[Value | None]) -> list[Value]:
    return [value for value in values if value is not None and is_token(value)]


def constant_way(selector: Value, count: int, is_case: bool) -> int | None:
    """Return the branch that a constant takes. A Case's last is for any index out of range."""
    if selector.constant is None or selector.rank:
        return None
    number = selector.constant.array().item()
    return int(bool(number)) if not is_case else number if 0 <= number < count else count - 1
