"""ATC's flags, and their translation into options."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from graphkiln.atc.keys.catalogue import KEYS
from graphkiln.atc.keys.config import Config
from graphkiln.atc.keys.settings import Refusal
from graphkiln.atc.resolve import resolve_options
from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.pipeline.options.parse import LOCAL_OPTIONS, Resolved
from graphkiln.pipeline.request.faults import Fault, suggest
from graphkiln.pipeline.request.metrics import METRICS

KEYS_BY_FLAG = {key.flag.removeprefix("--"): key.name for key in KEYS.values() if key.flag}

# The flags that are no GraphEngine key, each with its values if they are few.
_COMMAND_FLAGS: dict[str, tuple[str, ...]] = {
    "mode": ("0", "1", "3", "6"),
    "dump_mode": ("0", "1"),
    "raw_ge_options_ignore_unsupported": ("true", "false"),
    "verify": ("true", "false"),
    "metric": METRICS,
    **dict.fromkeys(["model", "output", "om", "json", "check_report", "singleop"], ()),
    **dict.fromkeys(["raw_ge_options", "data", "tolerance"], ()),
}
_INERT_FLAGS = {
    "weight": "it names a Caffe model's weights",
    "op_name_map": "it renames Caffe layers",
    "is_input_adjust_hw_layout": "a CPU has no NC1HWC0 layout",
    "is_output_adjust_hw_layout": "a CPU has no NC1HWC0 layout",
}
_ALL_FLAGS = {*KEYS_BY_FLAG, *_COMMAND_FLAGS, *_INERT_FLAGS}
_OWN_FLAGS = {"data", "tolerance", "metric", "verify"}  # ATC has none of these.
_CODES: dict[tuple[str, ...], str] = {("true", "false"): "E10005", ("0", "1"): "E10006"}


class _RawOptions(BaseModel, extra="forbid"):
    scopes: Annotated[dict[str, dict[str, Any]], Field(alias="compile options")]


class Flags:
    """A command line as ATC reads it: --name=value or --name value, and the last one wins.

    As with its getopt_long, a name may be cut short while only one flag starts so.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        self.faults: list[Fault] = []
        self.values: dict[str, str] = {}
        pending = list(reversed(arguments))
        while pending:
            argument = pending.pop()
            flag, sign, value = argument.partition("=")
            if not flag.startswith("-"):
                hint = 'Write --name=value, and quote a value that holds ";" or a space.'
                self.faults.append(Fault(argument, f"{argument!r} belongs to no flag.", hint))
                continue
            if not sign and pending and not pending[-1].startswith("--"):
                value, sign = pending.pop(), "="
            self._set(flag.lstrip("-").replace("-", "_"), value.strip() if sign else None)

    def __getitem__(self, flag: str) -> str:
        return self.values.get(flag, "")

    def require(self, *flags: str) -> None:
        for flag in flags:
            if not self[flag] and all(fault.key != flag for fault in self.faults):
                hint = "Give 5 for ONNX, or 3 for TensorFlow." if flag == "framework" else ""
                code = "E10007" if flag == "framework" else "E10004"
                self.faults.append(Fault(flag, f"--{flag} is required.", hint, code))

    def resolve(self) -> Resolved:
        """Return the options, with the faults of the whole command line."""
        keys = {KEYS_BY_FLAG[f]: value for f, value in self.values.items() if f in KEYS_BY_FLAG}
        target = keys.pop("ge.socVersion") if self["soc_version"] in ("host", *TARGETS) else None
        scopes = self._raw_options()
        raw_keys = {key for scope in scopes.values() for key in scope}
        names = {
            key: f"--{f}" for f, key in KEYS_BY_FLAG.items() if key in keys or key not in raw_keys
        }
        options: dict[str, Any] = {**keys, "ge.optionNameMap": json.dumps(names)}
        if self["raw_ge_options_ignore_unsupported"] == "true":
            options["unknown_options"] = "warn"
        # ATC writes fusion_result.json unless it is told not to.
        scopes["build"] = {"ge.exportCompileStat": "1", **scopes.get("build", {})}
        resolved = resolve_options(
            target=target, options=options, ge=scopes, strict=False, honoured=LOCAL_OPTIONS
        )
        notes = [f"--{f} has no effect: {why}." for f, why in _INERT_FLAGS.items() if self[f]]
        return replace(
            resolved, notes=(*resolved.notes, *notes), faults=(*self.faults, *resolved.faults)
        )

    def _set(self, flag: str, value: str | None) -> None:
        meant = _complete(flag)
        flag = meant[0] if len(meant) == 1 else flag
        allowed = _COMMAND_FLAGS.get(flag)
        if len(meant) > 1:
            hint = f"Write one of: {', '.join(f'--{name}' for name in meant)}."
            self.faults.append(Fault(flag, f"--{flag} is ambiguous.", hint))
        elif not meant:
            hint = suggest(
                f"--{flag}", [f"--{f}" for f in _ALL_FLAGS], "See `graphkiln atc --help`."
            )
            self.faults.append(Fault(flag, f"There is no flag --{flag}.", hint))
        elif value is None:
            self.faults.append(
                Fault(flag, f"--{flag} has no value.", f"Write --{flag}=...", "E10004")
            )
        elif allowed and value not in allowed:
            hint, code = f"Choose from: {', '.join(allowed)}.", _CODES.get(allowed, "E10001")
            self.faults.append(Fault(flag, f"--{flag}={value} is not supported.", hint, code))
        else:
            self.values[flag] = value

    def _raw_options(self) -> dict[str, dict[str, Any]]:
        if not self["raw_ge_options"]:
            return {}
        try:
            return Config(Path(self["raw_ge_options"]), "--raw_ge_options").json(_RawOptions).scopes
        except Refusal as refusal:
            self.faults += refusal.faults
            return {}


def _complete(start: str) -> list[str]:
    """Return the flags that this may stand for. One of ours never makes one of ATC's ambiguous."""
    if start in _ALL_FLAGS:
        return [start]
    found = {flag for flag in _ALL_FLAGS if start and flag.startswith(start)}
    return sorted(found - _OWN_FLAGS or found)
