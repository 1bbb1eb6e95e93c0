"""The table of stages and their cached runner, shared by `compile` and the Celery tasks."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pkgutil import resolve_name
from typing import Any

from graphkiln.pipeline.collector import collecting_seldom
from graphkiln.pipeline.fingerprint import cache_key, remember
from graphkiln.pipeline.option_files import libraries_unchanged
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.request.options import Options, ReadFrom
from graphkiln.pipeline.verify.verdict import Verdict
from graphkiln.runtime.floats import ieee_floats
from graphkiln.store import DamagedError, Entry, Key, Store
from graphkiln.store.access import PUBLIC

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
    mode: int = PUBLIC  # The widest permissions that its results may have. It changes no byte.

    @property
    def cache_key(self) -> Key:
        """Where its artefact is remembered, so that one look-up stands for all five stages."""
        tuned_on = self.data if self.is_tuned else None
        return cache_key("artefact", self.source, self.options, self.tolerance, tuned_on)

    @property
    def is_tuned(self) -> bool:
        """Whether its precision is calibrated, or fitted to its tolerance."""
        narrow = self.options.get("precision", "fp32") != "fp32"
        calibrated = self.options.get("calibrate") or self.options.get("calibration")
        return bool(calibrated) or (narrow and self.tolerance is not None)


@dataclass(frozen=True)
class Stage:
    name: str
    function: str  # Imported on first use: answering from the cache needs no compiler.


@dataclass(frozen=True)
class Outcome:
    key: Key
    cached: bool


@dataclass(frozen=True)
class Result:
    artefact: Key
    verdict: Verdict | None  # None if it has not been verified.
    cached: bool  # No compile stage ran.


CHECK = Stage("check", "graphkiln.pipeline.options.stage:check")
PREPROCESS = Stage("preprocess", "graphkiln.pipeline.preprocess.stage:preprocess")
PLACEMENT = Stage("placement", "graphkiln.pipeline.placement.stage:place")
FUSION = Stage("fusion", "graphkiln.pipeline.fusion.stage:fuse")
BUILD = Stage("build", "graphkiln.pipeline.build.stage:build")
STAGES = (CHECK, PREPROCESS, PLACEMENT, FUSION, BUILD)
VERIFY = Stage("verify", "graphkiln.pipeline.verify.stage:verify")


def run_request(
    request: Request, store: Store, announce: Callable[[Stage], object] = lambda stage: None
) -> Result:
    """Run every stage that is not cached, in this process. `announce` hears each one start."""
    try:
        return _run_request(request, store, announce)
    except DamagedError:  # The object has been removed, so this time its stage runs again.
        return _run_request(request, store, announce)


def run_stage(stage: Stage, previous: Key, request: Request, store: Store) -> Outcome:
    options = _options_of(request, stage, store)
    stage_key = _stage_key(stage, previous, options, request)
    entry = store.lookup(stage_key)
    cached = entry is not None
    if entry is None:
        function: StageFunction = resolve_name(stage.function)
        with collecting_seldom(), _working(options):
            entry = function(previous, options, store, **_keywords(stage, request))
        remember(stage_key, entry, store)
    if stage is BUILD:
        remember(request.cache_key, entry, store)
    return Outcome(entry.key, cached)


def run_verify(artefact: Key, request: Request, store: Store) -> Verdict:
    """Check an artefact against its source. A mismatch raises `VerificationError`."""
    if known := find_verdict(artefact, request, store):
        return known
    with _working(parse_options(request.options)):
        verdict: Verdict = resolve_name(VERIFY.function)(artefact, request, store)
    if verdict.verified:  # What this machine could not check, another may.
        entry = Entry(store.put(json.dumps(asdict(verdict)).encode()))
        remember(_verdict_key(artefact, request), entry, store)
    return verdict


def find_result(request: Request, store: Store) -> Result | None:
    """Return the request's artefact if it is cached, with its verdict if that is cached too."""
    entry = store.lookup(request.cache_key)
    if entry is None:
        return None
    verdict = find_verdict(entry.key, request, store) if request.verify else None
    return Result(entry.key, verdict, cached=True)


def find_verdict(artefact: Key, request: Request, store: Store) -> Verdict | None:
    entry = store.lookup(_verdict_key(artefact, request))
    if entry is None:
        return None
    fields = json.loads(store.get(entry.key))
    return Verdict(**{**fields, "cases": tuple(fields["cases"])})


def first_uncached(request: Request, store: Store) -> Stage | None:
    """Return the first compile stage whose result is not in the cache."""
    previous = request.source
    for stage in STAGES:
        if stage is PREPROCESS and request.is_tuned and not store.lookup(_plan_key(request)):
            return stage
        options = _options_of(request, stage, store)
        entry = store.lookup(_stage_key(stage, previous, options, request))
        if entry is None:
            return stage
        previous = entry.key
    return None


def _run_request(request: Request, store: Store, announce: Callable[[Stage], object]) -> Result:
    key, cached = request.source, True
    if entry := store.lookup(request.cache_key):
        key = entry.key
    else:
        for stage in STAGES:
            announce(stage)
            outcome = run_stage(stage, key, request, store)
            key, cached = outcome.key, cached and outcome.cached
    if not request.verify:
        return Result(key, None, cached)
    announce(VERIFY)
    return Result(key, run_verify(key, request, store), cached)


def _options_of(request: Request, stage: Stage, store: Store) -> Options:
    """Return the request's options, with what tuning finds."""
    if stage is CHECK or not request.is_tuned:
        return parse_options(request.options)
    plan = store.lookup(_plan_key(request))
    if plan is None:
        with _working(parse_options(request.options)):
            plan = resolve_name("graphkiln.pipeline.search.stage:tune")(request, store)
        remember(_plan_key(request), plan, store)
    return parse_options({**request.options, **json.loads(store.get(plan.key))})


def _plan_key(request: Request) -> Key:
    """One plan serves every target."""
    options = {**request.options, "target": None}
    return cache_key("plan", request.source, options, request.data, request.tolerance)


@contextmanager
def _working(options: Options) -> Iterator[None]:
    """Keep what a cache key does not cover from changing a result."""
    with ieee_floats(), libraries_unchanged(options):
        yield


def _keywords(stage: Stage, request: Request) -> dict[str, Any]:
    """A file remembers its tolerance."""
    if stage is BUILD and request.tolerance is not None:
        return {"tolerance": float(request.tolerance)}
    return {}


def _stage_key(stage: Stage, previous: Key, options: Options, request: Request) -> Key:
    read = _options_read_by(stage, options) | _keywords(stage, request)
    return cache_key(stage.name, previous, read)


def _verdict_key(artefact: Key, request: Request) -> Key:
    return cache_key(VERIFY.name, artefact, request.cache_key, request.data)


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
