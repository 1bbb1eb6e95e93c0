"""From what the user wrote to `Options`: everything that can be checked without the model."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from graphkiln.pipeline.codegen.targets import find_target
from graphkiln.pipeline.options.faults import Fault, refuse, suggest
from graphkiln.pipeline.options.model import Options
from graphkiln.pipeline.options.values import read_pairs
from graphkiln.runtime.errors import RequestError

_MAPPINGS = {
    name for name, info in Options.model_fields.items() if get_origin(info.annotation) is dict
}
_DEFAULTS = Options()


@dataclass(frozen=True)
class Resolved:
    options: dict[str, Any]  # For `Request.options`.
    notes: tuple[str, ...] = ()  # To be shown: what was accepted but has no effect.
    faults: tuple[Fault, ...] = ()  # The options at fault are left out of `options`.


def resolve_options(
    *,
    shapes: Mapping[str, Any] | None = None,
    dims: Mapping[str, Any] | None = None,
    target: str = "host",
    precision: str = "fp32",
    fallback: bool = True,
    options: Mapping[str, Any] | None = None,
    ge: Mapping[str, Any] | None = None,
    folder: Path = Path(),
    strict: bool = True,
) -> Resolved:
    """Turn `compile`'s keywords, or a manifest's, into a request's options.

    Relative paths start from `folder`. Unless `strict` is off, any fault raises `OptionsError`.
    """
    keywords = {
        "shapes": shapes,
        "dims": dims,
        "target": target,
        "precision": precision,
        "fallback": fallback,
    }
    given = {name: value for name, value in keywords.items() if not _is_default(name, value)}
    faults: list[Fault] = []
    if not isinstance(options, Mapping | None):
        faults.append(Fault("options", f"options is {options!r}, not a mapping of keys to values."))
        options = None
    if ge:
        faults.append(Fault("ge", "GraphEngine's keys are not supported."))
    for key, value in (options or {}).items():
        faults += _add(given, str(key), value)
    parsed = _parse(given, faults)
    resolved = parsed.model_dump(mode="json", exclude_defaults=True)
    try:
        resolved["target"] = find_target(parsed.target).name
    except RequestError as error:
        faults.append(Fault("target", error.message, error.hint))
    if parsed.custom_op_libraries:
        paths = [
            (folder / Path(name).expanduser()).absolute() for name in parsed.custom_op_libraries
        ]
        resolved["custom_op_libraries"] = list(map(str, paths))
        resolved["file_digests"] = {str(path): _digest(path, faults) for path in sorted(paths)}
    if strict:
        refuse(faults)
    return Resolved(resolved, (), tuple(faults))


def parse_options(mapping: Mapping[str, Any]) -> Options:
    """Validate options under their plain names, reporting every fault at once."""
    faults: list[Fault] = []
    options = _parse(mapping, faults)
    refuse(faults)
    return options


def _digest(path: Path, faults: list[Fault]) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        message = f"The library {path} cannot be read: {error.strerror}."
        faults.append(Fault("custom_op_libraries", message, "Check the path."))
        return ""


def _is_default(name: str, value: Any) -> bool:
    return value is None or (isinstance(value, str | bool) and value == getattr(_DEFAULTS, name))


def _add(given: dict[str, Any], key: str, value: Any) -> Iterator[Fault]:
    """Add an option. `pin.NAME` is one entry of the mapping `pin`, and mappings merge."""
    name, _, entry = key.partition(".")
    if name in _MAPPINGS:
        try:
            entries = {entry: value} if entry else read_pairs(value)
            given[name] = {**read_pairs(given.get(name, {})), **entries}
        except (ValueError, TypeError):
            given[name] = given.get(name, value) if entry else value  # Validation will say why.
    elif given.setdefault(key, value) is not value and given[key] != value:
        yield Fault(key, f"{key} is given as both {given[key]!r} and {value!r}.", "Give it once.")


def _parse(mapping: Mapping[str, Any], faults: list[Fault]) -> Options:
    """Return the options that are valid, and add the others' faults to `faults`."""
    try:
        options = Options.model_validate(mapping)
    except ValidationError as error:
        faults += [_explain(details) for details in error.errors()]
        wrong = {details["loc"][0] for details in error.errors()}
        options = Options.model_validate({k: v for k, v in mapping.items() if k not in wrong})
    faults += _conflicts(options)
    return options


def _explain(details: ErrorDetails) -> Fault:
    key, *path = details["loc"]
    if details["type"] == "extra_forbidden":
        hint = suggest(str(key), Options.model_fields, "`graphkiln options` lists them.")
        return Fault(str(key), f"There is no option {key!r}.", hint)
    place = f"{key}{''.join(f'[{step!r}]' for step in path)}"
    if details["type"] == "value_error":
        problem = str(details["ctx"]["error"])
    else:
        problem = (
            details["msg"].replace("Input", repr(details["input"]), 1).partition(", unable")[0]
        )
    info = Options.model_fields.get(str(key))
    return Fault(str(key), f"Option {place}: {problem}.", (info and info.description) or "")


def _conflicts(options: Options) -> Iterator[Fault]:
    barred: dict[str, str] = dict.fromkeys(options.exclude_engines, "exclude_engines holds it")
    if not options.fallback:
        barred["framework"] = "fallback is off"
    if {"native", "framework"} <= barred.keys():
        yield Fault(
            "exclude_engines",
            "Neither the native engine nor the framework engine may be used.",
            "Allow one of them: the host engine does only shape arithmetic.",
        )
    for node, engine in options.pin.items():
        if engine == "framework" and not options.fallback:
            message = f"Node {node!r} is pinned to the framework engine, but {barred[engine]}."
            yield Fault("pin", message, "Drop the pin, or allow fallback.")
    if repeated := sorted({name for name in options.outputs if options.outputs.count(name) > 1}):
        yield Fault("outputs", f"outputs holds {repeated[0]!r} twice.", "Name each output once.")
