"""The table of stages and their cached runner, shared by `compile` and the Celery tasks.

Every command of the farm reads the table, so pydantic and the compiler are imported only on use.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter, itemgetter
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from graphkiln.pipeline import bank
from graphkiln.pipeline.collector import collecting_seldom
from graphkiln.pipeline.fingerprint import cache_key, remember
from graphkiln.pipeline.formats.extras import RUN_FALLBACK
from graphkiln.pipeline.request.request import Findings, Request
from graphkiln.pipeline.trials.results import Progress, Suspended, Trial, Trials, perform
from graphkiln.runtime.floats import ieee_floats
from graphkiln.store import DamagedError, Entry, Key, Store
from graphkiln.store.objects import Tap

if TYPE_CHECKING:
    from graphkiln.pipeline.request.options import Options

_Made = TypeVar("_Made")


@dataclass(frozen=True)
class Outcome:
    key: Key  # What the next stage takes: the captured source, a program, or the artefact.
    cached: bool
    findings: Findings = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    name: str
    function: str  # Under graphkiln.pipeline.
    needed: Callable[[Request], bool] = lambda request: True
    goes_with: str = ""  # A worker that is told to take that stage takes this one too.
    runs_model: bool = False  # It, or its trials, had best run on the target's CPU.
    advisory: bool = False  # A trial that crashes or breaks a limit is a finding, and fails no job.

    def load(self) -> Any:
        return resolve_name(f"graphkiln.pipeline.{self.function}")

    def find(self, previous: Key, request: Request, store: Store) -> Outcome | None:
        """Return the outcome if the cache has it."""
        raise NotImplementedError

    def run(self, previous: Key, request: Request, store: Store) -> Outcome:
        """Work the outcome out, and cache it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Conversion(Stage):
    """Adds to a source what its exporter makes of it: `function(source, store) -> key, cached`.

    It reads no option. Only a machine with the exporter knows its cache key, so `run` looks it up.
    """

    def find(self, previous: Key, request: Request, store: Store) -> Outcome | None:
        """Return the latest conversion, whichever versions made it."""
        from graphkiln.pipeline.formats.conversions import latest_conversion

        key = latest_conversion(request.source, store)
        return Outcome(key, cached=True) if key else None

    def run(self, previous: Key, request: Request, store: Store) -> Outcome:
        with ieee_floats():
            return Outcome(*self.load()(request.source, store))


@dataclass(frozen=True)
class Transform(Stage):
    """Makes the next form of the model: `function(previous, options, store) -> Entry`."""

    reads_all_options: bool = False  # Or else those that `ReadFrom` gives it or an earlier stage.
    writes_model: bool = False  # It gets the tolerance and the bank too.

    def find(self, previous: Key, request: Request, store: Store) -> Outcome | None:
        entry = store.lookup(self._cache_key(previous, request))
        return Outcome(entry.key, cached=True) if entry else None

    def run(self, previous: Key, request: Request, store: Store) -> Outcome:
        with collecting_seldom(), _reproducibly(request):
            entry = self.load()(previous, _parse(request), store, **self._keywords(request))
        remember(self._cache_key(previous, request), entry, store)
        return Outcome(entry.key, cached=False)

    def _cache_key(self, previous: Key, request: Request) -> Key:
        options = _parse(request)
        so_far = [stage.name for stage in _until(self.name)]
        read = None if self.reads_all_options else options.read_by(so_far)
        values = options.model_dump(mode="json", include=read)
        return cache_key(self.name, previous, values, self._keywords(request))

    def _keywords(self, request: Request) -> dict[str, Any]:
        if not self.writes_model:
            return {}
        if request.tolerance is None:
            return {"bank": request.bank}
        accepted = {"tolerance": float(request.tolerance), "metric": request.metric}
        return {"bank": request.bank, **accepted}


def _with_options(request: Request, findings: Findings, store: Store) -> Request:
    return replace(request, options={**request.options, **findings})


def _with_records(request: Request, findings: Findings, store: Store) -> Request:
    """Give the request the snapshot that it would take now, so that its next build is cached."""
    found, _ = bank.decode(findings["records"].encode())
    records = bank.merge(found, bank.of_cpu(bank.load_snapshot(request.bank, store), request.cpu))
    return replace(request, bank=bank.save_snapshot(records, store))


@dataclass(frozen=True)
class Experiment(Stage):
    """Runs the model and leaves it as it is.

    `function(previous, request, store, run_until, trials)` returns `Findings`. Before the build
    they change the request. After it they are fields of the job's record.
    """

    conclusive: Callable[[Findings], bool] = lambda findings: True  # Others are not cached.
    timed: Callable[[Request], bool] = lambda request: False  # It may ask for timed trials.
    view: Callable[[Request], Request] = lambda request: request  # What of a request it may see.
    apply: Callable[[Request, Findings, Store], Request] = _with_options

    def find(self, previous: Key, request: Request, store: Store) -> Outcome | None:
        entry = store.lookup(self.key_of(previous, request))
        return Outcome(previous, True, json.loads(store.get(entry.key))) if entry else None

    def run(self, previous: Key, request: Request, store: Store) -> Outcome:
        key = self.key_of(previous, request)
        with _reproducibly(request), Trials(store, request.cpu).pinned(key) as trials:
            findings = self.load()(previous, request, store, _run_until, trials)
        # Later stages read what a search has found, however poor its trials.
        if self.conclusive(findings) and not (self.advisory and trials.are_poor):
            remember(key, Entry(store.put(json.dumps(findings).encode())), store)
        return Outcome(previous, False, findings)

    def key_of(self, previous: Key, request: Request) -> Key:
        request = replace(request, bank=None)  # A bank that grows sets off no new measurement.
        if self.timed(request):
            return cache_key(self.name, previous, request.cache_key, request.data, request.cpu)
        if not follows_build(self.name):
            return cache_key(self.name, previous, request.cache_key)
        # An artefact has its options in it, so a verdict that a search has got is found again.
        judged_by = request.source, request.data, request.tolerance, request.metric
        return cache_key(self.name, previous, *judged_by)


@dataclass(frozen=True)
class Contest(Experiment):
    """Runs the model beside the request's baseline, unless they are one."""

    def find(self, previous: Key, request: Request, store: Store) -> Outcome | None:
        if request.baseline and request.baseline["artefact"] == previous:
            return Outcome(previous, cached=True)
        return super().find(previous, request, store)

    def key_of(self, previous: Key, request: Request) -> Key:
        return cache_key(super().key_of(previous, request), request.baseline, request.cpu)


_TABLE = (
    CONVERT := Conversion(
        "convert",
        "formats.conversions:convert",
        lambda request: bool(request.extra),
        goes_with="check",
    ),
    CHECK := Transform("check", "options.stage:check", reads_all_options=True),
    Experiment(
        "search",
        "search.stage:search",
        attrgetter("needs_search"),
        goes_with="preprocess",
        runs_model=True,
        timed=attrgetter("is_timed"),
        view=attrgetter("untuned"),
    ),
    Experiment(
        "tune",
        "tune.stage:tune",
        attrgetter("is_tuned"),
        goes_with="build",
        runs_model=True,
        timed=attrgetter("is_tuned"),
        apply=_with_records,
    ),
    Transform("preprocess", "preprocess.stage:preprocess"),
    Transform("placement", "placement.stage:place"),
    Transform("fusion", "fusion.stage:fuse"),
    BUILD := Transform("build", "build.stage:build", writes_model=True),
    Experiment(
        "verify",
        "verify.stage:verify",
        attrgetter("verify"),
        runs_model=True,
        conclusive=itemgetter("verified"),  # What this machine could not check, another may.
    ),
    Experiment(
        "measure",
        "measure.stage:measure",
        attrgetter("measure"),
        goes_with="verify",
        runs_model=True,
        advisory=True,
        conclusive=lambda findings: "speed" in findings,
        timed=attrgetter("measure"),
    ),
    Contest(
        "compare",
        "measure.comparison:compare",
        lambda request: request.baseline is not None,
        goes_with="verify",
        runs_model=True,
        advisory=True,
    ),
)
STAGES: Mapping[str, Stage] = {stage.name: stage for stage in _TABLE}


@dataclass(frozen=True)
class Result:
    artefact: Key
    cached: bool  # Neither the build ran, nor any stage before it.
    findings: Findings  # Of the stages after the build.
    next_stage: str | None = None  # The first of those that has still to run.


def route(request: Request) -> list[str]:
    """Return the stages that a request goes through."""
    return [name for name, stage in STAGES.items() if stage.needed(request)]


def extras_by_stage(request: Request) -> dict[str, list[str]]:
    """Return what a worker must have for the stages that need the source's own framework."""
    return {
        name: [request.extra]
        for name in (route(request) if request.extra else ())
        if STAGES[name] is CONVERT or STAGES[name].runs_model or request.extra in RUN_FALLBACK
    }


def taken_with(names: Collection[str]) -> list[str]:
    """Return the stages of a worker that is told to take these."""
    return [name for name, stage in STAGES.items() if name in names or stage.goes_with in names]


def follows_build(name: str) -> bool:
    return STAGES[name] not in _until(BUILD.name)


def run_stage(name: str, previous: Key, request: Request, store: Store) -> Outcome:
    """Find or work out a stage's outcome. It raises `Suspended` if trials must run first."""
    if (stage := STAGES[name]) is CONVERT:
        return stage.run(previous, request, store)
    converted = as_converted(request, store)
    if converted is None:
        raise DamagedError("The store has lost the model's conversion.", "Submit it again.")
    settled = settle(name, converted, store)
    previous = converted.source if previous == request.source else previous
    outcome = stage.find(previous, settled, store) or stage.run(previous, settled, store)
    if stage is BUILD:
        for key in {converted.cache_key, request.identity}:  # A batch pins the second.
            remember(key, Entry(outcome.key), store)
    return outcome


def run_trial(trial: Trial, key: Key, store: Store) -> bool:
    """Run a trial in this process. Return False if the store had its result already."""
    return perform(trial, key, store, _run_until)


def with_local_trials(
    work: Callable[[], _Made], store: Store, progress: Progress = lambda done, total: None
) -> _Made:
    """Call `work` until it is no longer suspended, running its trials on this machine."""
    try:
        return work()
    except Suspended as raised:
        suspended = raised.with_traceback(None)  # Whose frames may hold a model.
    from graphkiln.pipeline.trials.local import LocalRunner  # Most builds have no trials.

    with closing(LocalRunner(run_trial, store, progress)) as runner:
        while True:
            runner.run(suspended)
            try:
                return work()
            except Suspended as raised:
                suspended = raised.with_traceback(None)


def run_until(last: str, request: Request, store: Store) -> Key:
    """Run the stages up to and with `last` on this machine, and return what it makes."""
    return with_local_trials(partial(_run_until, last, request, store), store)


def run_request(
    request: Request,
    store: Store,
    announce: Callable[[str], object] = lambda name: None,
    progress: Progress = lambda done, total: None,
    tap: Tap | None = None,
) -> Result:
    """Run every stage that is not cached, on this machine.

    `announce` hears each one start, and `tap` sees the artefact's bytes as they are built.
    """
    try:
        return _run_request(request, store, announce, progress, tap)
    except DamagedError:  # The object has been removed, so this time its stage runs again.
        return _run_request(request, store, announce, progress, tap)


def as_converted(request: Request, store: Store) -> Request | None:
    """Return the request as the stages after the conversion see it, if the store has that."""
    if not CONVERT.needed(request):
        return request
    found = CONVERT.find(request.source, request, store)
    return replace(request, source=found.key, extra="") if found else None


def settle(name: str, request: Request, store: Store) -> Request:
    """Return the request as a stage sees it: up to the build, with what was found before.

    A job carries only a key from worker to worker, so findings are read from the cache. A stage
    whose findings the store has lost runs again.
    """
    stage, settled = STAGES[name], request
    for earlier in () if follows_build(name) else _until(name)[:-1]:
        if isinstance(earlier, Experiment) and earlier.needed(request):
            findings = run_stage(earlier.name, request.source, request, store).findings
            settled = earlier.apply(settled, findings, store)
    return stage.view(settled) if isinstance(stage, Experiment) else settled


def _run_until(last: str, request: Request, store: Store) -> Key:
    key = request.source
    for stage in _until(last):
        if stage.needed(request):
            key = run_stage(stage.name, key, request, store).key
    return key


def _run_request(
    request: Request,
    store: Store,
    announce: Callable[[str], object],
    progress: Progress,
    tap: Tap | None,
) -> Result:
    if CONVERT.needed(request):
        announce(CONVERT.name)
        request = replace(request, source=CONVERT.run(request.source, request, store).key, extra="")
    built = store.lookup(request.cache_key)
    key, cached, findings = built.key if built else request.source, True, Findings()
    for name in filter(follows_build, route(request)) if built else route(request):
        announce(name)
        view = store.tapped(tap) if name == BUILD.name else store
        outcome = with_local_trials(partial(run_stage, name, key, request, view), store, progress)
        if follows_build(name):
            findings |= outcome.findings
        else:
            key, cached = outcome.key, cached and outcome.cached
    return Result(key, cached, findings)


def _until(last: str) -> tuple[Stage, ...]:
    return _TABLE[: list(STAGES).index(last) + 1]


def _parse(request: Request) -> "Options":
    from graphkiln.pipeline.options.parse import parse_options

    return parse_options(request.options)


@contextmanager
def _reproducibly(request: Request) -> Iterator[None]:
    """Keep what a cache key does not cover from changing a result."""
    from graphkiln.pipeline.option_files import libraries_unchanged

    with ieee_floats(), libraries_unchanged(_parse(request)):
        yield
