"""Write the manual's generated tables: `python -m scripts.write_tables`.

Each stands between `<!-- generated: NAME -->` and `<!-- end -->`, in any page.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from onnx.defs import OpSchema

from graphkiln.atc.keys.catalogue import KEYS, SCOPES
from graphkiln.atc.listing import ge_rows, plain_rows
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.registry import all_lowerings

DOCS = Path(__file__).parents[1] / "docs"

_TABLE = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

_NATIVE = "native"
_BY_DEFINITION = "native, through ONNX's function body"
_KNOWN_LENGTH = "native if the length is known, else framework"
_FRAMEWORK = "framework"

_IMPORTED = {"Constant"}  # The importer makes it a weight.
_SEEN_THROUGH = {
    *("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceAt"),
    *("SequenceLength", "SplitToSequence", "ConcatFromSequence"),
    *("Optional", "OptionalHasElement", "OptionalGetElement"),
}

Rows = Iterator[Sequence[str]]
"""The heading comes first."""


def _options() -> Rows:
    yield "Option", "Default", "Choices", "Meaning"
    for row in plain_rows():
        yield f"`{row.name}`", row.default, row.values, row.meaning


def _effective_keys() -> Rows:
    yield "Key", "Scopes", "ATC flag", "Values", "Meaning"
    for row in (row for row in ge_rows() if row.effect):
        scopes = "all" if set(row.scopes) == set(SCOPES) else ", ".join(row.scopes)
        yield f"`{row.key}`", scopes, row.flag and f"`{row.flag}`", row.values, row.meaning


def _inert_keys() -> Rows:
    spellings = defaultdict(list)
    for key in (key for key in KEYS.values() if key.reason):
        spellings[key.reason].append(f"`{key.name}`" + (key.flag and f" (`{key.flag}`)"))
    yield "No effect, because", "Keys, with their ATC flags"
    for reason, keys in sorted(spellings.items()):
        yield reason, ", ".join(keys)


def _operators() -> Rows:
    engines = {key: _NATIVE for key in all_lowerings() if key[0] != OWN_DOMAIN}
    engines |= {(s.domain, s.name): _engine_of(s) for s in onnx.defs.get_all_schemas()}
    names = defaultdict(list)
    for (domain, name), engine in sorted(engines.items()):
        names[domain, engine].append(name)
    yield "Domain", "Engine", "Count", "Operators"
    for domain in sorted({domain for domain, _ in names}):
        for engine in _NATIVE, _BY_DEFINITION, _KNOWN_LENGTH, _FRAMEWORK:
            if listed := names.get((domain, engine)):
                yield domain or "ai.onnx", engine, str(len(listed)), ", ".join(listed)


def _engine_of(schema: OpSchema) -> str:
    if schema.name in _SEEN_THROUGH:
        return _KNOWN_LENGTH
    if schema.name in _IMPORTED or (schema.domain, schema.name) in all_lowerings():
        return _NATIVE
    defined = schema.has_function or schema.has_context_dependent_function
    on_tensors = all(any(t.startswith("tensor") for t in formal.types) for formal in schema.inputs)
    return _BY_DEFINITION if defined and on_tensors else _FRAMEWORK


_TABLES = {
    "options": _options,
    "effective": _effective_keys,
    "inert": _inert_keys,
    "operators": _operators,
}


def _markdown(rows: Rows) -> str:
    heading = next(rows)
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines
    )


def with_tables(page: str) -> str:
    """Return a page with its generated tables brought up to date."""
    return _TABLE.sub(lambda found: found[1] + _markdown(_TABLES[found[2]]()) + found[3], page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
