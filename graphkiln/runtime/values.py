"""Frozen dataclasses that take half as long to define.

`dataclass` compiles each method of each class anew at every start, which for a description's
classes took longer than loading a small model. These share the methods that are seldom called.
"""

from dataclasses import dataclass
from typing import TypeVar, dataclass_transform


class Value:
    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={item!r}" for name, item in vars(self).items())
        return f"{type(self).__qualname__}({fields})"


_Value = TypeVar("_Value", bound=Value)


@dataclass_transform(frozen_default=True)
def frozen(cls: type[_Value]) -> type[_Value]:
    return dataclass(frozen=True, eq=False, repr=False)(cls)
