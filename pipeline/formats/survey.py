"""What a source model says about the inputs that are worth trying, and about its outputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Column(NamedTuple):
    input: str
    position: int | None = None  # Along the last axis, or None for every element.


@dataclass(frozen=True)
class Survey:
    steering: Collection[str] = ()
    """Inputs that may set a size or a loop's length, where wild values could exhaust memory."""
    categories: Mapping[Column, Sequence[Any]] = field(default_factory=dict)
    """The values that an encoder lists. It may refuse any other."""
    thresholds: Mapping[Column, Sequence[float]] = field(default_factory=dict)
    """The constants that an input is compared with."""
    ignored: Collection[Column] = ()
    """Features to which some columns of a matrix product give no weight."""
    divisors: Sequence[float] = ()
    """Constants whose quotients are then rounded or compared."""
    resized_to: Sequence[int] = ()
    """The sizes to which it resizes by taking the nearest pixel."""
    codes: Collection[str] = ()
    """Outputs whose integers are quantised numbers."""
    scores: Collection[str] = ()
    """Outputs of attention scores, where a masked one is -inf or the type's lowest number."""
