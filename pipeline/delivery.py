"""Writing a built model out, with the files that its options ask for beside it."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from graphkiln.pipeline.formats.sources import load_source
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.readers import locations
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.request import Request
from graphkiln.runtime.atomic import Chunks, Draft, Drafts
from graphkiln.runtime.container import Container, read_description
from graphkiln.runtime.description import Description
from graphkiln.runtime.weights import linked_model, open_weights
from graphkiln.store import Key, Store

FUSION_REPORT = "fusion_result.json"


def deliver(
    artefact: Key,
    request: Request,
    store: Store,
    path: Path,
    alone: bool = False,
    replaces: Path | None = None,
    draft: Draft | None = None,
) -> list[Path]:
    """Write the model to `path` and its other files beside it, or none. Return them, model first.

    Unless the model is `alone` in its folder, the other files' names start with its own.
    `replaces` is the model's final place, if it is to be moved on from `path`.
    `draft` is the model's file, if that is written already.
    """
    options = Options.model_validate(request.options)
    side_files = _side_files(artefact, request, store, path, "" if alone else f"{path.stem}_")
    draft = draft if draft and draft.path == path else None
    model_files = () if draft else _model_files(artefact, store, path, options.external_weights)
    written, home = [], (replaces or path).parent
    with Drafts(request.mode) as drafts:
        for file, chunks in chain(side_files, model_files):
            drafts.write(file, chunks, replaces=home / os.path.relpath(file, path.parent))
            written.append(file)
        if draft:
            drafts.adopt(draft)
            written.append(path)
    return [written[-1], *written[:-1]]


def writes_other_files(request: Request) -> bool:
    options = Options.model_validate(request.options)
    asked = options.fusion_report or options.save_original or options.dump_graphs
    return asked or options.external_weights != "off"


def _side_files(
    artefact: Key, request: Request, store: Store, path: Path, prefix: str
) -> Iterator[tuple[Path, Chunks]]:
    options = Options.model_validate(request.options)
    if options.fusion_report:
        report = json.dumps(fusion_result(read_description(store.path(artefact))), indent=2)
        yield path.with_name(f"{prefix}{FUSION_REPORT}"), [f"{report}\n".encode()]
    if options.save_original:
        name = f"{prefix}{options.original_name}" if options.original_name else ""
        for file, part in original_files(request.source, store, path, name).items():
            yield file, store.stream(part)
    if options.dump_graphs:
        from graphkiln.pipeline.graph_dumps import graph_files  # Which imports the compiler.

        for name, content in graph_files(request, store):
            yield path.with_name(f"{prefix}graphs") / name, [content]


def _model_files(
    artefact: Key, store: Store, path: Path, external_weights: str
) -> Iterator[tuple[Path, Chunks]]:
    """The model comes last, so that it never names weights that are not there yet."""
    if external_weights == "off":
        yield path, store.stream(artefact)
        return
    for _ in store.stream(artefact):  # The store must find any damage itself, to mend it.
        pass
    with Container(store.path(artefact)) as container, open_weights(container) as weights:
        summary = weights.summarise()
        own, shared = f"{path.stem}_weight_combined", f"weight_{summary.sha256.hex()}"
        name = f"weight/{own if external_weights == 'own' else shared}"
        yield path.parent / name, weights.as_file(summary)
        yield path, linked_model(container, summary, name)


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


def original_files(key: Key, store: Store, beside: Path, name: str) -> dict[Path, Key]:
    """Say where the captured source is saved."""
    source = load_source(key, store)
    form = find_format(source.format)
    named = beside.with_name(name or f"{beside.stem}_original{form.suffix}")
    model = form.saved_path(source, named)
    files = {Path(locations.beside(str(model), file)): part for file, part in source.files.items()}
    return {model: source.model, **files}
