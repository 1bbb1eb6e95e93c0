"""The base of the operators that fusion rules make.

Such an operator is a dataclass that is generic in its operands. A rule makes a `Linear[Value]`,
and the lowering is a method of the same `Linear[Tensor]`, so mypy checks one against the other.

In the graph it is an ordinary node. Its operands are the inputs, and its fields the attributes,
as plain data in which an operand is its position among the inputs. So the codec and the passes
need not know these classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum, EnumType
from functools import cache
from types import UnionType
from typing import (
    Any,
    ClassVar,
    Generic,
    Self,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.graph.dtypes import DType
from graphkiln.pipeline.graph.model import OWN_DOMAIN, Node, Value
from graphkiln.pipeline.ops.registry import lowering

T = TypeVar("T")
_field_types = cache(get_type_hints)


@dataclass(frozen=True)
class Fused(Generic[T]):
    """A field is an operand, a number, a size, text, a DType or an enum; or else a sequence or a
    dataclass of such fields. Any may be `| None`. `widen` means what it does to `lowering`."""

    op: ClassVar[str]  # As `is_op` takes it.

    def __init_subclass__(cls, widen: bool = True) -> None:
        super().__init_subclass__()
        cls.op = f"{OWN_DOMAIN}.{cls.__name__}"

        @lowering(cls.__name__, domain=OWN_DOMAIN, widen=widen)
        def lower(*inputs: Tensor, **attributes: Any) -> Any:
            return _typed(cls, attributes, inputs).lower()

    def lower(self: "Fused[Tensor]") -> Tensor | Sequence[Tensor]:
        raise NotImplementedError

    @classmethod
    def of(cls, node: Node) -> Self:
        """Read back a node that `as_node` made."""
        operator: Self = _typed(cls, node.attributes, node.inputs)
        return operator

    def as_node(self: "Fused[Value]", outputs: Sequence[Value]) -> Node:
        node = Node(type(self).__name__, [], [*outputs], domain=OWN_DOMAIN)
        node.attributes = _plain(self, node.inputs)
        return node


def _plain(item: Any, operands: list[Value | None]) -> Any:
    if isinstance(item, Value):
        operands.append(item)
        return len(operands) - 1
    if is_dataclass(item) and not isinstance(item, DType):
        given = (f.name for f in fields(item) if getattr(item, f.name) is not f.default)
        return {name: _plain(getattr(item, name), operands) for name in given}
    if isinstance(item, list | tuple):
        return [_plain(part, operands) for part in item]
    return item.name if isinstance(item, Enum) else item


def _typed(kind: Any, item: Any, operands: Sequence[object]) -> Any:
    if item is None:
        return None
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]
    if isinstance(kind, TypeVar):
        return operands[item]
    if isinstance(item, dict):
        kind = get_origin(kind) or kind
        types = _field_types(kind)
        return kind(**{name: _typed(types[name], part, operands) for name, part in item.items()})
    if isinstance(item, list):
        return tuple(_typed(get_args(kind)[0], part, operands) for part in item)
    return kind[item] if isinstance(kind, EnumType) else item
