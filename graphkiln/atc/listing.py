"""Every option and key, described: for `graphkiln options`, and for the manual's tables."""

import json
import re
from dataclasses import dataclass
from typing import Literal, get_args, get_origin

from graphkiln.atc.keys.catalogue import KEYS
from graphkiln.atc.keys.translate import MEANINGS
from graphkiln.pipeline.request.options import Options, option_meanings


@dataclass(frozen=True)
class PlainRow:
    name: str
    default: str
    values: str
    meaning: str


@dataclass(frozen=True)
class GeRow:
    key: str
    scopes: tuple[str, ...]
    flag: str
    values: str
    effect: bool
    meaning: str


def plain_rows() -> list[PlainRow]:
    rows = []
    for name, info in Options.model_fields.items():
        if name != "file_digests":
            choices = get_args(info.annotation) if get_origin(info.annotation) is Literal else ()
            default = "" if info.default in ([], {}, None) else json.dumps(info.default).strip('"')
            meaning = option_meanings()[name]
            rows.append(PlainRow(name, default, ", ".join(map(str, choices)), meaning))
    return rows


def ge_rows() -> list[GeRow]:
    rows = []
    for key in KEYS.values():
        meaning = f"No effect: {key.reason}." if key.reason else MEANINGS[key.canonical]
        if key.canonical != key.name:
            meaning = f"The same as {key.canonical}. {meaning}"
        values = re.sub(r"\.\.$", " or more", key.values).replace("..", " to ").replace("|", ", ")
        rows.append(GeRow(key.name, key.scopes, key.flag, values, not key.reason, meaning))
    return rows
