"""Following edges, whatever the nodes are."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_Item = TypeVar("_Item", bound=Hashable)


def reach(starts: Iterable[_Item], neighbours: Callable[[_Item], Iterable[_Item]]) -> list[_Item]:
    """Return the starts and all that they lead to, each once, the nearest first."""
    found = list(seen := dict.fromkeys(starts))
    for item in found:
        fresh = {other: None for other in neighbours(item) if other not in seen}
        seen |= fresh
        found += fresh
    return found
