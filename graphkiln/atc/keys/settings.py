"""GraphEngine's options, checked and merged across their scopes, and the table of their effects."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphkiln.atc.keys.catalogue import KEYS, PER_MODEL, SCOPES, GeKey
from graphkiln.pipeline.readers.locations import local
from graphkiln.pipeline.request.faults import Fault, nearest, suggest

# What a YAML or Python boolean stands for, among a key's choices.
_BOOLEANS = {True: ("1", "true", "True", "enable"), False: ("0", "false", "False", "disable")}
_CODES = {"true|false": "E10005", "0|1": "E10006", KEYS["log"].values: "E10010"}
_SHOWN_CHARACTERS = 200


class Refusal(Exception):
    """Stops the translation of one group of keys. The others go on."""

    def __init__(self, *faults: Fault) -> None:
        self.faults = faults


@dataclass(frozen=True)
class _Setting:
    spelt: str
    scope: str | None  # None for a key given among the plain options.
    value: str


class Settings:
    """The value in force for each key, under its canonical name."""

    def __init__(self, folder: Path, warn_of_unknown: bool) -> None:
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        self.display_names: Mapping[str, str] = {}
        self._folder = folder
        self._warn_of_unknown = warn_of_unknown
        self._given: list[_Setting] = []
        self._in_force: dict[str, _Setting] = {}

    def add_scopes(self, scopes: Any) -> None:
        if not isinstance(scopes, Mapping):
            self.faults.append(Fault("ge", "ge is not a mapping.", suggest("", SCOPES)))
            return
        for scope in [name for name in scopes if name not in SCOPES]:
            hint = suggest(str(scope), SCOPES)
            self.faults.append(Fault(str(scope), f"ge has no scope {scope!r}.", hint))
        for scope in SCOPES:
            if not isinstance(keys := scopes.get(scope) or {}, Mapping):
                self.faults.append(Fault(scope, f"The {scope} scope is not a mapping of keys."))
                continue
            for name, value in keys.items():
                self.add(str(name), value, scope)

    def add(self, name: str, value: Any, scope: str | None = None) -> None:
        """Set a key, over what weaker scopes said. With no scope, any key is allowed."""
        key = KEYS.get(name)
        if key is None or not (scope is None or key.allowed_in(scope)):
            fault = _misplaced(name, scope)
            if self._warn_of_unknown:
                self.notes.append(f"{fault} It is ignored.")
            else:
                self.faults.append(fault)
            return
        setting = _Setting(name, scope, _as_text(value, key))
        earlier = self._in_force.pop(key.canonical, None)
        if earlier and earlier.scope == scope and earlier.value != setting.value:
            message = f"{earlier.spelt} and {name} are one option, and are given two values."
            self.faults.append(Fault(name, message, "Give one of them.", "E10056"))
        if setting.value:  # GraphEngine reads an empty value as none.
            self._in_force[key.canonical] = setting
            self._given.append(setting)

    def check_values(self) -> None:
        """Check every value given, even an overridden one, and forget those that are wrong."""
        for setting in self._given:
            key = KEYS[setting.spelt]
            if problem := _value_problem(setting.value, key.values):
                self.faults.append(self._fault(setting, *problem))
                if self._in_force.get(key.canonical) is setting:
                    del self._in_force[key.canonical]

    def __contains__(self, key: str) -> bool:
        return key in self._in_force

    def __getitem__(self, key: str) -> str:
        """Return a key's value, which is empty if the key is not set."""
        return self._in_force[key].value if key in self._in_force else ""

    def __iter__(self) -> Iterator[str]:
        return iter(self._in_force)

    def on(self, key: str) -> bool:
        return self[key] in _BOOLEANS[True]

    def items(self, key: str, separators: str = ";") -> list[str]:
        """Split a value. Stray spaces and a trailing separator do not count."""
        items = map(str.strip, re.split(f"[{separators}]", self[key]))
        return [item for item in items if item]

    def path(self, text: str) -> Path:
        return (self._folder / local(text)).absolute()

    def name(self, key: str) -> str:
        """Return the key as the user knows it."""
        spelt = self._in_force[key].spelt if key in self._in_force else key
        return self.display_names.get(spelt, spelt)

    def bad(self, key: str, problem: str, hint: str = "", code: str = "E10001") -> Refusal:
        return Refusal(self._fault(self._in_force[key], problem, hint, code))

    def exclude(self, first: str, second: str, code: str) -> None:
        if first in self and second in self:
            raise self.conflict(first, second, code)

    def conflict(self, first: str, second: str, code: str) -> Refusal:
        one, other = (f"{self.name(key)}={_short(self[key])}" for key in (first, second))
        message = f"{one} cannot be used with {other}."
        return Refusal(Fault(self._in_force[first].spelt, message, "Drop one of them.", code))

    def require(self, key: str, needed: str, code: str = "E10004") -> None:
        if needed not in self:
            raise self.bad(key, f"it needs {self.name(needed)}", "Give that too.", code)

    def no_effect(self, key: str, reason: str) -> None:
        if key in self:
            self.notes.append(f"{self.name(key)}={_short(self[key])} has no effect: {reason}.")

    def _fault(self, setting: _Setting, problem: str, hint: str, code: str) -> Fault:
        name = self.display_names.get(setting.spelt, setting.spelt)
        place = f" in the {setting.scope} scope" if setting.scope else ""
        message = f"{name}={_short(setting.value)}{place}: {problem}."
        return Fault(setting.spelt, message, hint, code)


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


def _misplaced(name: str, scope: str | None) -> Fault:
    guess = nearest(name, [k for k in KEYS if scope is None or KEYS[k].allowed_in(scope)], 0.5)
    hint = (
        f"The nearest valid key is {guess!r}." if guess else "`graphkiln options` lists the keys."
    )
    if name in KEYS:
        homes = " or ".join(KEYS[name].scopes).replace(PER_MODEL, "build").replace("atc", "options")
        message = f"The key {name!r} is not allowed in the {scope} scope."
        return Fault(name, message, f"Move it to {homes}. {hint}")
    place = f" in the {scope} scope" if scope else ""
    return Fault(name, f"There is no key {name!r}{place}.", hint)


def _as_text(value: Any, key: GeKey) -> str:
    """GraphEngine's values are text, but YAML, JSON and Python give them types."""
    if isinstance(value, bool):
        spellings = [text for text in _BOOLEANS[value] if text in key.values.split("|")]
        return spellings[0] if spellings else str(value).lower()
    if isinstance(value, Mapping):
        return json.dumps({str(name): item for name, item in value.items()}, default=str)
    if isinstance(value, list | tuple):
        nested = any(isinstance(item, list | tuple) or ":" in str(item) for item in value)
        return (";" if nested else ",").join(_as_text(item, key) for item in value)
    return "" if value is None else str(value).strip()


def _value_problem(value: str, allowed: str) -> tuple[str, str, str] | None:
    if ".." in allowed:
        low, high = allowed.split("..")
        wanted = f"Give one from {low} to {high}." if high else f"Give {low} or more."
        if not re.fullmatch(r"-?[0-9]{1,30}", value):
            return "that is not a whole number", wanted, "E10001"
        if int(value) < int(low) or (high and int(value) > int(high)):
            return "that is out of range", wanted, "E10013"
    elif allowed and value not in allowed.split("|"):
        hint = f"Choose from: {allowed.replace('|', ', ')}."
        return "that is not one of its values", hint, _CODES.get(allowed, "E10001")
    return None


def _short(value: str) -> str:
    return value if len(value) <= _SHOWN_CHARACTERS else f"{value[:_SHOWN_CHARACTERS]}..."
