"""Redis's scripts. Each is files of lua/, joined after the facts that it shares with Python."""

import json
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any


def read_script(*parts: str, **constants: Any) -> str:
    files = (Path(__file__).with_name("lua") / f"{name}.lua" for name in parts)
    head = [f"local {name} = {_as_lua(value)}" for name, value in constants.items()]
    return "\n".join([*head, *(file.read_text(encoding="utf-8") for file in files)])


def _as_lua(value: Any) -> str:
    """Write a literal, which Redis compiles once. It would decode JSON on every call."""
    if is_dataclass(value):
        value = {name: field for name, field in vars(value).items() if field}
    if isinstance(value, dict):
        return "{" + ",".join(f"[{_as_lua(k)}]={_as_lua(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "{" + ",".join(map(_as_lua, value)) + "}"
    return json.dumps(value, ensure_ascii=False)
