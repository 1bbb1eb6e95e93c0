"""What the stages have made of a request so far, as the cache has it."""

import json
from contextlib import suppress

from graphkiln.pipeline.fingerprint import cache_key
from graphkiln.pipeline.request.request import Findings, Request
from graphkiln.pipeline.stages import (
    CONVERT,
    STAGES,
    Experiment,
    Result,
    as_converted,
    follows_build,
    route,
    settle,
)
from graphkiln.pipeline.trials.results import Suspended
from graphkiln.store import Key, Store


def find_result(request: Request, store: Store) -> Result | None:
    """Return the request's artefact if it is cached, with the findings that are cached too."""
    converted = as_converted(request, store)
    if converted is None or (entry := store.lookup(converted.cache_key)) is None:
        return None
    findings: Findings = {}
    for name in filter(follows_build, route(request)):
        outcome = STAGES[name].find(entry.key, converted, store)
        if outcome is None:
            return Result(entry.key, True, findings, name)
        findings |= outcome.findings
    return Result(entry.key, True, findings)


def find_plan(request: Request, store: Store) -> dict[str, str] | None:
    """Return the nodes' precisions as the request's search has settled them, if it has."""
    found = _find_findings("search", request, store)
    return None if found is None else found.get("node_precisions", {})


def plan_key(request: Request, store: Store) -> Key | None:
    """Return the cache key of what the request's search finds, for whoever must keep that."""
    search = STAGES["search"]
    assert isinstance(search, Experiment)
    if not search.needed(request) or not (converted := as_converted(request, store)):
        return None
    return search.key_of(converted.source, search.view(converted))


def find_tuning(request: Request, store: Store) -> Findings | None:
    """Return what the request's tuning has found, if it has run."""
    with suppress(Suspended):  # The store has lost the search on which it was based.
        return _find_findings("tune", request, store)
    return None


def find_choices(artefact: Key, request: Request, store: Store) -> dict[str, str] | None:
    """Return the `kernel_choices` that an artefact records, if there are any."""
    may_have = request.bank or request.is_tuned or request.options.get("kernel_choices")
    entry = store.lookup(cache_key("choices", artefact)) if may_have else None
    return json.loads(store.get(entry.key)) if entry else None


def first_uncached(request: Request, store: Store) -> str | None:
    """Return the first stage whose outcome is not in the cache."""
    if (converted := as_converted(request, store)) is None:
        return CONVERT.name
    key = converted.source
    for name in route(converted):
        outcome = STAGES[name].find(key, settle(name, converted, store), store)
        if outcome is None:
            return name
        key = outcome.key
    return None


def _find_findings(name: str, request: Request, store: Store) -> Findings | None:
    if not STAGES[name].needed(request) or not (converted := as_converted(request, store)):
        return None
    outcome = STAGES[name].find(converted.source, settle(name, converted, store), store)
    return outcome.findings if outcome else None
