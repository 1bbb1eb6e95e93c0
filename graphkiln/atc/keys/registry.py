"""The table of effects: functions from GraphEngine's keys to GraphKiln's options."""

from collections.abc import Callable, Mapping
from typing import Any

from graphkiln.atc.keys.settings import Settings

Plain = dict[str, Any]
"""Options under their plain names."""
Effect = Callable[[Settings], Plain]

EFFECTS: dict[Effect, Mapping[str, str]] = {}
"""Each function with the keys that it reads, and what each of them does."""


def effect(keys: Mapping[str, str]) -> Callable[[Effect], Effect]:
    """Register a function. It is called once if any of its keys is set."""

    def register(function: Effect) -> Effect:
        EFFECTS[function] = keys
        return function

    return register
