"""The files of an exported model: a shared library, its header, the weights and an example."""

import re
from collections.abc import Iterator
from pathlib import Path

from graphkiln.pipeline.engines.cpu.library import link_model
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.runtime.atomic import Chunks
from graphkiln.runtime.container import PROVENANCE, Container, Kind
from graphkiln.runtime.description import Description
from graphkiln.runtime.dumps import is_dump
from graphkiln.runtime.errors import RequestError
from graphkiln.runtime.weights import open_weights
from graphkiln.store import Store
from graphkiln.tools.export.tables import render_tables

EXAMPLE = "example.c"

# These would clash with the system's libraries, or with names inside this one.
_TAKEN_NAMES = re.compile("c|m|dl|pthread|kiln|kiln_context|make|pool|services|system")


def export_files(path: Path, name: str, store: Store) -> Iterator[tuple[str, Chunks]]:
    """Yield each file's name and bytes. `name` is the library's, and starts its C names."""
    if not re.fullmatch("[a-z][a-z0-9_]{0,63}", name):
        raise RequestError(
            f"A C library cannot be named {name!r}.",
            hint="Give a lower-case letter, and then up to 63 more, digits or underscores.",
        )
    if _TAKEN_NAMES.fullmatch(name):
        raise RequestError(
            f"A C library cannot be named {name!r}: a system library or GraphKiln's code has it.",
            hint=f"Choose another name, such as {name}_model.",
        )
    with Container(path) as container, open_weights(container) as weights:
        description = container.description(skip=PROVENANCE)
        _check_exportable(path, description)
        target, summary = find_target(description.target), weights.summarise()
        tables = render_tables(description, container.read(Kind.CODE), summary)
        header = _header(description)
        library = f"lib{name}.{'dylib' if target.is_macos else 'so'}"
        source = _rename(_library_source(header, tables), name)
        # The library must get as far as refusing a CPU that cannot run the model's code.
        linked = link_model(source, target.baseline(), store, resident_as=library)

        yield f"{name}.weights", weights.as_file(summary)
        yield library, [linked]
        yield f"{name}.h", [_rename(header, name).encode()]
        yield EXAMPLE, [_rename(_template(EXAMPLE), name).encode()]


def is_own_example(content: bytes) -> bool:
    """Whether this is the example just as it is exported, under whatever name."""
    header = re.search(rb'#include "([a-z0-9_]+)\.h"', content)
    return bool(header and content == _rename(_template(EXAMPLE), header[1].decode()).encode())


def _check_exportable(path: Path, description: Description) -> None:
    if functions := description.functions:
        nodes = [node for function in functions for node in function.sources]
        listed = ", ".join(map(repr, nodes[:3])) + ", ..." * (len(nodes) > 3)
        raise RequestError(
            f"{path} cannot be exported: it has nodes that run in {functions[0].framework}, "
            f"which needs Python ({listed}).",
            hint="`graphkiln inspect` says why. A model must compile with --no-fallback.",
        )
    gear = description.gears[0]
    if any(is_dump(port.name) for port in gear.outputs):
        raise RequestError(
            f"{path} cannot be exported: it writes tensor dumps, which needs Python.",
            hint="Compile it without the option `dump`.",
        )
    if opaque := [port for port in (*gear.inputs, *gear.outputs) if port.opaque]:
        raise RequestError(
            f"{path} cannot be exported: {opaque[0].name!r} is a {opaque[0].dtype}, "
            "and the C interface passes only numeric tensors of known rank.",
            hint="Run it from Python, or compile it with other outputs.",
        )


def _header(description: Description) -> str:
    gear = description.gears[0]
    rank = max([1, *(len(port.shape or ()) for port in (*gear.inputs, *gear.outputs))])
    counts = {"inputs": len(gear.inputs), "outputs": len(gear.outputs), "max_rank": rank}
    return re.sub(r"@(\w+)@", lambda found: str(counts[found[1]]), _template("model.h"))


def _library_source(header: str, tables: str) -> str:
    return "\n".join(
        [
            '#include "probe.h"\n#include "services.h"\n#include "system.h"',
            "#pragma GCC visibility push(default)",
            header.replace("#include <stdint.h>", ""),  # kiln.h has its types.
            "#pragma GCC visibility pop",
            _template("tables.h"),
            tables,
            _template("machine.c"),
            _template("weights.c"),
            _template("model.c"),
        ]
    )


def _rename(source: str, name: str) -> str:
    prefixes = {"model_": f"{name}_", "MODEL_": f"{name.upper()}_", "@name@": name}
    return re.sub(r"\bmodel_|\bMODEL_|@name@", lambda found: prefixes[found[0]], source)


def _template(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
