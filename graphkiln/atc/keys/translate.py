"""From GraphEngine's keys to plain options, with a note for each key that has no effect."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

# Importing these registers their effects.
from graphkiln.atc.keys import aipp, compiling, debugging, delivering, precision, shapes, tuning  # noqa: F401
from graphkiln.atc.keys.catalogue import KEYS
from graphkiln.atc.keys.settings import EFFECTS, Plain, Refusal, Settings
from graphkiln.pipeline.request.values import overlay

MEANINGS = {
    **{key: meaning for keys in EFFECTS.values() for key, meaning in keys.items()},
    "ge.optionNameMap": "A JSON object of the names by which messages call the keys.",
}
"""What each canonical key with an effect does."""


def translate(
    scopes: Any, loose: Mapping[str, Any], folder: Path, warn_of_unknown: bool = False
) -> tuple[Plain, Settings]:
    """Translate keys given by scope, and `loose` ones, which override them.

    Return the plain options, and the settings with their notes and faults.
    """
    ge = Settings(folder, warn_of_unknown)
    ge.add_scopes(scopes or {})
    for name, value in loose.items():
        ge.add(name, value)
    _attempt(_name_keys, ge)
    ge.check_values()
    _attempt(_check_parallel_compile, ge)
    for key in ge:
        if KEYS[key].reason:
            ge.no_effect(key, KEYS[key].reason)
    options: Plain = {}
    for function, keys in EFFECTS.items():
        if any(key in ge for key in keys):
            options = overlay(options, _attempt(function, ge))
    return options, ge


def _attempt(function: Callable[[Settings], Plain | None], ge: Settings) -> Plain:
    try:
        return function(ge) or {}
    except Refusal as refusal:
        ge.faults += refusal.faults
        return {}


def _name_keys(ge: Settings) -> None:
    try:
        names = json.loads(ge["ge.optionNameMap"] or "{}")
        ge.display_names = {key: str(name) for key, name in names.items()}
    except (ValueError, AttributeError, RecursionError):
        raise ge.bad("ge.optionNameMap", "that is not a JSON object") from None


def _check_parallel_compile(ge: Settings) -> None:
    if ge["ge.AllowMultiGraphParallelCompile"] == "1" and ge["ge.exec.variable_acc"] == "True":
        raise ge.conflict("ge.AllowMultiGraphParallelCompile", "ge.exec.variable_acc", "E10001")
