"""Rewrites the table at the end of docs/operators.md from the registered lowerings."""

from collections import defaultdict
from pathlib import Path

import onnx
from onnx.defs import OpSchema

from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.registry import all_lowerings

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
MARK = "<!-- `make operators` writes the rest of this page. -->\n"

NATIVE = "native"
BY_DEFINITION = "native, through ONNX's function body"
KNOWN_LENGTH = "native if the length is known, else framework"
FRAMEWORK = "framework"

_IMPORTED = {"Constant"}  # The importer makes it a weight.
_SEEN_THROUGH = {
    *("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceAt"),
    *("SequenceLength", "SplitToSequence", "ConcatFromSequence"),
    *("Optional", "OptionalHasElement", "OptionalGetElement"),
}


def engine_of(schema: OpSchema) -> str:
    if schema.name in _SEEN_THROUGH:
        return KNOWN_LENGTH
    if schema.name in _IMPORTED or (schema.domain, schema.name) in all_lowerings():
        return NATIVE
    defined = schema.has_function or schema.has_context_dependent_function
    on_tensors = all(any(t.startswith("tensor") for t in formal.types) for formal in schema.inputs)
    return BY_DEFINITION if defined and on_tensors else FRAMEWORK


def table() -> str:
    engines = {key: NATIVE for key in all_lowerings() if key[0] != OWN_DOMAIN}
    engines |= {(s.domain, s.name): engine_of(s) for s in onnx.defs.get_all_schemas()}
    names = defaultdict(list)
    for (domain, name), engine in sorted(engines.items()):
        names[domain, engine].append(name)
    rows = ["| domain | engine | count | operators |", "|---|---|---|---|"]
    for domain in sorted({domain for domain, _ in names}):
        for engine in NATIVE, BY_DEFINITION, KNOWN_LENGTH, FRAMEWORK:
            if listed := names.get((domain, engine)):
                cells = [domain or "ai.onnx", engine, str(len(listed)), ", ".join(listed)]
                rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(["", *rows, ""])


def current_page() -> str:
    return PAGE.read_text().partition(MARK)[0] + MARK + table()


if __name__ == "__main__":
    PAGE.write_text(current_page())
