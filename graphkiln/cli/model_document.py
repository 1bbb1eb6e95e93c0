"""A compiled model's description as JSON."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from graphkiln.dashboard.gears import arena_sizes
from graphkiln.runtime.description import ENGINE_NAMES, Description, Port
from graphkiln.runtime.dumps import is_dump


def count_engines(description: Description) -> dict[str, int]:
    counts = Counter(placement.engine for placement in description.gears[0].placements)
    return {name: counts[name] for name in ENGINE_NAMES}


def model_document(path: Path, description: Description) -> dict[str, Any]:
    """Describe the model. Where gears differ in a size, the top level lists the sizes."""
    gears = description.gears
    return {
        "inputs": _merged([gear.inputs for gear in gears]),
        "outputs": _merged([gear.outputs for gear in gears]),
        "target": description.target,
        "engines": count_engines(description),
        "bytes": path.stat().st_size,
        "cpu_features": description.cpu_features,
        "compiler": description.compiler,
        "source_sha256": description.source_sha256,
        "options": json.loads(description.options),
        "tolerance": description.tolerance,
        "metric": description.metric or "max",
        "notes": description.notes,
        "functions": [
            {"framework": function.framework, "sources": function.sources}
            for function in description.functions
        ],
        "gears": [
            {
                "inputs": _merged([gear.inputs]),
                "outputs": _merged([gear.outputs]),
                "working_bytes": arena_sizes(gear).total(),
                **{
                    part: [asdict(item) for item in getattr(gear, part)]
                    for part in ("dimensions", "placements", "fusions", "tasks")
                },
            }
            for gear in gears
        ],
    }


def _merged(gears: Sequence[Sequence[Port]]) -> list[dict[str, Any]]:
    merged = []
    for ports in zip(*gears, strict=True):
        shapes = [port.shape for port in ports if port.shape is not None]
        axes = [list(dict.fromkeys(sizes)) for sizes in zip(*shapes, strict=False)]
        shape = [sizes[0] if len(sizes) == 1 else sizes for sizes in axes] if shapes else None
        if is_dump((first := ports[0]).name):
            continue
        marks = {"optional": first.default is not None, "host_only": first.host_only}
        merged.append(
            {"name": first.name, "dtype": first.dtype, "shape": shape}
            | {mark: True for mark, is_set in marks.items() if is_set}
        )
    return merged
