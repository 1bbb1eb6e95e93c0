"""Every option and key, described: for `graphkiln options`, and for the tables in docs/.

`python -m graphkiln.pipeline.options.listing docs` writes those tables anew.
"""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin

from graphkiln.pipeline.options.ge.catalogue import KEYS
from graphkiln.pipeline.options.ge.translate import MEANINGS
from graphkiln.pipeline.options.model import Options

_TABLE = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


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
            meaning = " ".join((info.description or "").split())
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


def with_tables(page: str) -> str:
    """Return a page with its generated tables brought up to date."""
    heading = ("key", "scopes", "ATC flag", "values", "meaning")
    tables = {
        "options": _markdown(
            ("option", "default", "choices", "meaning"),
            [(f"`{row.name}`", row.default, row.values, row.meaning) for row in plain_rows()],
        ),
        "effective": _markdown(heading, [_cells(row) for row in ge_rows() if row.effect]),
        "inert": _markdown(heading, [_cells(row) for row in ge_rows() if not row.effect]),
    }
    return _TABLE.sub(
        lambda match: f"{match[1]}{tables[match[2]]}{match[3]}" if match[2] in tables else match[0],
        page,
    )


def _cells(row: GeRow) -> tuple[str, ...]:
    scopes = "all" if len(row.scopes) == 4 else ", ".join(row.scopes)
    return f"`{row.key}`", scopes, row.flag and f"`{row.flag}`", row.values, row.meaning


def _markdown(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines
    )


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*.md"):
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
