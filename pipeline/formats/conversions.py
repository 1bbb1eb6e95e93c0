"""The convert stage, and how machines that lack an exporter find what another has made with it."""

from dataclasses import replace
from importlib.util import find_spec

from graphkiln.pipeline.fingerprint import cache_key, remember
from graphkiln.pipeline.formats.converted import Converted
from graphkiln.pipeline.formats.extras import versions_of
from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.sources import load_source, save_source
from graphkiln.pipeline.formats.table import find_format
from graphkiln.store import Key, Store

_LATEST = "latest conversion"


def convert(key: Key, store: Store) -> tuple[Key, bool]:
    """Return a source with its conversion, if it needs one, and whether that was at hand."""
    source = load_source(key, store)
    form = find_format(source.format)
    if source.conversion or not isinstance(form, Converted):
        return key, True
    if not find_spec(form.extra) and (latest := latest_conversion(key, store)):
        return latest, True
    versions = versions_of(form.extra)
    exact = cache_key("conversion", key, versions)
    entry = found = store.lookup(exact)
    if entry is None:
        conversion = form.convert(source, store)
        entry = save_source(
            replace(source, framework_version=versions, conversion=conversion), store
        )
        remember(exact, entry, store)
    store.remember(cache_key(_LATEST, key), entry)
    return entry.key, found is not None


def load_converted(key: Key, store: Store) -> Source:
    """Load a source whose graph is wanted, outside the stages."""
    return load_source(convert(key, store)[0], store)


def latest_conversion(key: Key, store: Store) -> Key | None:
    """Return what `convert` last gave for a source, on whichever machine."""
    entry = store.lookup(cache_key(_LATEST, key))
    return entry.key if entry else None
