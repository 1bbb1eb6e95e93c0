"""Options as users give them, under their plain names or as GraphEngine's keys, made into one."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from graphkiln.atc.keys.catalogue import KEYS
from graphkiln.pipeline.engines.cpu.targets import TARGETS, find_target
from graphkiln.pipeline.options.parse import GivenOptions, Resolved, is_option, no_such_option
from graphkiln.pipeline.request.faults import Fault, refuse
from graphkiln.pipeline.request.values import overlay


def resolve_options(
    *,
    options: Mapping[str, Any] | None = None,
    ge: Mapping[str, Any] | None = None,
    beneath: Mapping[str, Any] | None = None,
    folder: Path = Path(),
    strict: bool = True,
    honoured: Collection[str] = (),
    **keywords: Any,
) -> Resolved:
    """Turn `compile`'s keywords, or a manifest's, into a request's options.

    Each of `keywords` is an option. One that is not None counts as given, even with its default.
    `beneath` holds plain options that those given replace.
    Relative paths start from `folder`. Unless `strict` is off, any fault raises `OptionsError`.
    `honoured` names those of `LOCAL_OPTIONS` that the caller acts on.
    """
    given = GivenOptions(folder)
    for name, value in keywords.items():
        if value is not None:
            given.add(name, value)
    if not isinstance(options, Mapping | None):
        given.faults.append(Fault("options", "options is not a mapping of keys to values."))
        options = None
    others = {}
    for key, value in (options or {}).items():
        if is_option(str(key)):
            given.add(str(key), value)
        else:
            others[str(key)] = value
    _add_keys(given, ge, others, folder)
    given.values = overlay(beneath or {}, given.values)
    resolved = given.resolve(honoured)
    if strict:
        refuse(resolved.faults)
    return resolved


def _add_keys(given: GivenOptions, scopes: Any, loose: Mapping[str, Any], folder: Path) -> None:
    """Add what GraphEngine's keys mean, beneath the plain options."""
    warn = given.values.get("unknown_options") == "warn"
    unknown = [no_such_option(key, KEYS) for key in loose if key not in KEYS]
    if warn:
        given.notes += [f"{fault} It is ignored." for fault in unknown]
    else:
        given.faults += unknown
    keys = {key: value for key, value in loose.items() if key in KEYS}
    if scopes or keys:
        # Imported here because its schemas take longer to build than most requests to check.
        from graphkiln.atc.keys.translate import translate

        by_keys, ge = translate(scopes, keys, folder, warn)
        given.faults += [*ge.faults, *_contradictions(given.values, by_keys)]
        given.notes += ge.notes
        given.values = overlay(by_keys, given.values)


def _contradictions(plain: Mapping[str, Any], by_keys: Mapping[str, Any]) -> Iterator[Fault]:
    """The precision and the target name a result, so GraphEngine's keys must agree with them."""
    for name in sorted({"precision", "target"} & plain.keys() & by_keys.keys()):
        given, implied = plain[name], by_keys[name]
        if given != implied and (name == "precision" or _platform(given) != _platform(implied)):
            message = f"The {name} is {given!r}, but GraphEngine's keys set it to {implied!r}."
            yield Fault(name, message, f"Give {implied} as the {name}, or drop the key.")


def _platform(target: Any) -> tuple[str, ...]:
    """The system and the architecture, which are all that the keys say of a target."""
    return find_target(target).cpu_features[:2] if target in ("host", *TARGETS) else ()
