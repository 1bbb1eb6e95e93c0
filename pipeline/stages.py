"""The table of stages and their cached runner, shared by `compile` and the Celery tasks."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from graphkiln.pipeline.options.model import Options, ReadFrom
from graphkiln.store import Entry, Key, Store

StageFunction = Callable[[Key, Options, Store], Entry]
"""Takes the previous stage's result, which for the first two stages is the captured source."""


@dataclass(frozen=True)
class Request:
    """One model to build."""

    source: Key
    options: Mapping[str, Any] = field(default_factory=dict)  # With the target resolved.
    data: Key | None = None
    tolerance: float | None = None
    verify: bool = True


@dataclass(frozen=True)
class Stage:
    name: str
    function: str  # Imported on first use: answering from the cache needs no compiler.


@dataclass(frozen=True)
class Outcome:
    key: Key
    cached: bool


CHECK = Stage("check", "graphkiln.pipeline.options.stage:check")
PREPROCESS = Stage("preprocess", "graphkiln.pipeline.preprocess.stage:preprocess")
PLACEMENT = Stage("placement", "graphkiln.pipeline.placement.stage:place")
FUSION = Stage("fusion", "graphkiln.pipeline.fusion.stage:fuse")
BUILD = Stage("build", "graphkiln.pipeline.build.stage:build")
STAGES = (CHECK, PREPROCESS, PLACEMENT, FUSION, BUILD)


def run_stage(stage: Stage, previous: Key, request: Request, store: Store) -> Outcome:
    options = Options.model_validate(request.options)
    read = _options_read_by(stage, options)
    text = json.dumps([compiler_fingerprint(), stage.name, previous, read], sort_keys=True)
    cache_key = hashlib.sha256(text.encode()).hexdigest()
    if entry := store.lookup(cache_key):
        return Outcome(entry.key, cached=True)
    function: StageFunction = resolve_name(stage.function)
    entry = function(previous, options, store)
    store.remember(cache_key, entry)
    return Outcome(entry.key, cached=False)


def _options_read_by(stage: Stage, options: Options) -> dict[str, Any]:
    if stage is CHECK:
        return options.model_dump(mode="json")
    so_far = {ReadFrom(earlier.name) for earlier in STAGES[: STAGES.index(stage) + 1]}
    names = {
        name
        for name, info in Options.model_fields.items()
        if any(mark in info.metadata for mark in so_far)
    }
    return options.model_dump(mode="json", include=names)


@cache
def compiler_fingerprint() -> str:
    """Hash the compiler's own code and its libraries' versions."""
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    for folder in ("pipeline", "runtime"):
        for path in sorted((package / folder).rglob("*.*")):
            if path.suffix in (".py", ".c", ".h"):
                digest.update(path.read_bytes())
    for library in ("numpy", "onnx", "onnxruntime", "ziglang"):
        digest.update(metadata.version(library).encode())
    return digest.hexdigest()
