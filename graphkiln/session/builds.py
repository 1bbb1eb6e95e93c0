"""From a source to a loaded model: through the cache, or else through the compiler, once."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from graphkiln.runtime.errors import BuildError, GraphKilnError, ModelError, UnreachableError
from graphkiln.runtime.model import Model, load
from graphkiln.session.cache import Cache
from graphkiln.session.notices import report_compiling
from graphkiln.session.record import Job, Record


def load_or_build(cache: Cache, threads: int | None) -> tuple[Record, Model]:
    """Raise an OSError or a GraphKilnError, which says why, if ONNX Runtime must run it."""
    if cache.model is None:
        raise ModelError("it is not a file that can be read")
    if found := _load(cache, cache.find(), threads):
        return found
    try:
        return _build(cache, threads)
    except (OSError, GraphKilnError):  # As in a read-only store that was tuned after it was filled.
        if found := _load(cache, cache.find(any_bank=True), threads):
            return found
        raise


def _build(cache: Cache, threads: int | None) -> tuple[Record, Model]:
    with cache.locked():
        if found := _load(cache, record := cache.find(), threads):
            return found
        if record:
            cache.store.check(record.artefact)  # Which removes it, if it is damaged.
        report_compiling(cache.source.name)
        record = _accepted(_examine(cache, None))
    return record, load(cache.artefact(record), threads)


def verify_on(feeds: Mapping[str, Any], cache: Cache, record: Record) -> None:
    """Verify a model that generated inputs could not. Raise as `load_or_build` does."""
    with cache.locked():
        if not cache.describes_source(record):
            raise BuildError("it was changed or removed before it could be verified")
        latest = cache.find()
        if not (latest and (latest.verified or latest.refusal)):
            latest = _examine(cache, dict(feeds))
    if _accepted(latest).artefact != record.artefact:
        raise BuildError("the compiler was changed before it could be verified")


def _load(cache: Cache, record: Record | None, threads: int | None) -> tuple[Record, Model] | None:
    if record:
        with suppress(ModelError):  # The file has been collected, or is damaged.
            return record, load(cache.artefact(_accepted(record)), threads)
    return None


def _accepted(record: Record) -> Record:
    if record.refusal:
        raise BuildError(record.refusal)
    return record


def _examine(cache: Cache, feeds: dict[str, Any] | None) -> Record:
    from graphkiln.session.child import run_job  # A warm start needs none of its imports.

    with cache.source.as_file() as path:
        record = run_job(Job(path, cache.store.folder.root.parent, feeds))
    if record.model is None:  # It was refused before, or without, a word of what was read.
        record = replace(record, model=cache.model, files=cache.files(record.files))
    if not cache.describes_source(record):
        raise BuildError("it was changed while it was being compiled")
    with suppress(UnreachableError):
        cache.keep(record)
    return record
