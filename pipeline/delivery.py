"""Writing a built model out, with the files that its options ask for beside it."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any

from graphkiln.pipeline import locations
from graphkiln.pipeline.options.model import Options
from graphkiln.pipeline.sources import load_source
from graphkiln.pipeline.stages import Request
from graphkiln.runtime.container import Container, read_description
from graphkiln.runtime.description import Description
from graphkiln.runtime.weights import move_weights_out, open_weights
from graphkiln.store import Key, Store

FUSION_REPORT = "fusion_result.json"


def deliver(
    artefact: Key, request: Request, store: Store, path: Path, alone: bool = False
) -> list[Path]:
    """Write the model to `path`, whose folder exists, and return every file written.

    Unless the model is `alone` in its folder, the other files' names start with its own.
    """
    options = Options.model_validate(request.options)
    prefix = "" if alone else f"{path.stem}_"
    written = []
    if options.fusion_report:
        report = fusion_result(read_description(store.path(artefact)))
        written.append(path.with_name(f"{prefix}{FUSION_REPORT}"))
        written[-1].write_text(json.dumps(report, indent=2) + "\n")
    if options.save_original:
        name = f"{prefix}{options.original_name}" if options.original_name else ""
        for file, part in original_files(request.source, store, path, name).items():
            file.parent.mkdir(parents=True, exist_ok=True)
            store.export(part, file)
            written.append(file)
    if options.dump_graphs:
        from graphkiln.pipeline.graph_dumps import write_graphs  # Which imports the compiler.

        written += write_graphs(request, store, path.with_name(f"{prefix}graphs"))
    store.export(artefact, path)
    if options.external_weights != "off":
        written.append(path.parent / "weight" / _weights_name(path, options.external_weights))
        move_weights_out(path, written[-1])
    return [path, *written]


def fusion_result(description: Description) -> dict[str, Any]:
    """Count each rule's matches and fusions in each gear, in GraphEngine's layout."""
    graphs = {}
    for index, gear in enumerate(description.gears):
        matched = Counter(fusion.rule for fusion in gear.fusions)
        fired = Counter(fusion.rule for fusion in gear.fusions if not fusion.refusal)
        counts = {
            rule: {"match_times": str(matched[rule]), "effect_times": str(fired[rule])}
            for rule in sorted(matched)
        }
        graphs[f"session_and_graph_id_0_{index}"] = {"graph_fusion": counts, "ub_fusion": {}}
    return graphs


def _weights_name(path: Path, mode: str) -> str:
    if mode == "own":
        return f"{path.stem}_weight_combined"
    digest = hashlib.sha256()
    with Container(path) as container, open_weights(container) as weights:
        for chunk in weights.chunks():
            digest.update(chunk)
    return f"weight_{digest.hexdigest()}"


def original_files(key: Key, store: Store, beside: Path, name: str) -> dict[Path, Key]:
    """Say where the captured source is saved. One of several files gets a folder of its own."""
    source = load_source(key, store)
    name = name or f"{beside.stem}_original.{'onnx' if source.format == 'onnx' else 'pb'}"
    model, folder = beside.with_name(name), beside.with_name(Path(name).stem)
    if source.files or source.format == "saved_model":
        model = folder / ("saved_model.pb" if source.format == "saved_model" else name)
    files = {Path(locations.beside(str(model), file)): part for file, part in source.files.items()}
    return {model: source.model, **files}
