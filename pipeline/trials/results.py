"""What a stage asks for, and how the results are kept.

A stage that asks for trials whose results are not in the store is *suspended*. Its runner has them
run, and starts the stage again from the top. So the stage must be cheap, and must ask for the same
trials whenever it gets the same results.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any

from graphkiln.pipeline.fingerprint import cache_key, remember
from graphkiln.pipeline.request.request import RunUntil
from graphkiln.runtime import errors
from graphkiln.runtime.errors import BuildError, ChangedFileError, GraphKilnError, UnreachableError
from graphkiln.runtime.floats import ieee_floats
from graphkiln.store import DamagedError, Entry, Key, Store, pins
from graphkiln.store.remote import REQUESTS_AT_ONCE
from graphkiln.store.streaming import map_in_threads

Progress = Callable[[int, int], object]
"""Hears how many of a stage's trials are done, and how many it has asked for so far."""

_PINNED_SECONDS = 3 * 86400  # After a search's latest round, in case it never ends.


@dataclass(frozen=True)
class Trial:
    """A call of `function(store, run_until, **arguments)`, which returns JSON and uses one thread.

    The arguments must settle the result. A stored object that the result names is kept with it.
    """

    function: str  # Such as "graphkiln.pipeline.measure.stage:time_model".
    arguments: Mapping[str, Any] = field(default_factory=dict)  # As JSON.
    timed: bool = False  # It gets a core to itself, and its result holds for one kind of CPU.
    target: str | None = None  # One that its CPU must run.
    crowded: bool = False  # Its runner has given up waiting for a core of its own.

    def key(self, cpu: str) -> Key:
        return cache_key("trial", self.function, self.arguments, cpu if self.timed else None)


@dataclass(frozen=True)
class TrialResult:
    seconds: float  # How long the trial took, whenever that was.
    returned: Any = None
    error: GraphKilnError | None = None  # What it raised, such as a plan's BuildError.
    poor: bool = False  # Another run might well do better, so it serves only until the stage ends.

    @property
    def value(self) -> Any:
        """What the function returned. If it raised an error, so does this."""
        if self.error:
            raise self.error
        return self.returned


class Suspended(BaseException):
    """A stage cannot go on before these trials have run. It is no error, for a stage to catch."""

    def __init__(self, missing: Mapping[Key, Trial], done: int) -> None:
        super().__init__(missing, done)
        self.missing, self.done = missing, done


class Trials:
    """The trials of one run of a stage."""

    def __init__(self, store: Store, cpu: str) -> None:
        self.cpu = cpu  # The kind that runs the timed ones. Empty if none runs the target.
        self._store = store
        self._results: dict[Key, TrialResult] = {}

    @property
    def seconds(self) -> float:
        """What the trials so far took, on one core. Unlike a clock, it is the same on each run."""
        return sum(result.seconds for result in self._results.values())

    @property
    def are_poor(self) -> bool:
        return any(result.poor for result in self._results.values())

    def mark_poor(self, trial: Trial) -> None:
        key = trial.key(self.cpu)
        self._results[key] = replace(self._results[key], poor=True)

    def run(self, trials: Sequence[Trial]) -> list[TrialResult]:
        """Return the results, or suspend the stage. Trials of one call run side by side."""
        if not self.cpu and any(trial.timed for trial in trials):
            raise BuildError(
                "This build must time the model, and no CPU at hand runs its target.",
                hint="Compile on such a machine, or start a worker on one.",
            )
        keys = [trial.key(self.cpu) for trial in trials]
        self._results |= _find(set(keys) - self._results.keys(), self._store)
        asked = zip(keys, trials, strict=True)
        if missing := {key: trial for key, trial in asked if key not in self._results}:
            raise Suspended(missing, len(self._results))
        return [self._results[key] for key in keys]

    @contextmanager
    def pinned(self, search: Key) -> Iterator["Trials"]:
        """Keep the results from the garbage collector for as long as the stage is suspended."""
        name = f"trials-{search}"
        try:
            yield self
        except Suspended as suspended:
            results = [*self._results, *suspended.missing]
            pins.pin(self._store, name, results=results, seconds=_PINNED_SECONDS)
            raise
        except GraphKilnError:
            self._forget_doubtful()  # The pin stays, so that a retry repeats nothing else.
            raise
        self._forget_doubtful()
        if self._results:
            pins.unpin(self._store, name)

    def _forget_doubtful(self) -> None:
        """An error may be the machine's, so it counts only until the stage has ended."""
        for key, result in self._results.items():
            if result.error or result.poor:
                self._store.forget(key)


def perform(trial: Trial, key: Key, store: Store, run_until: RunUntil) -> bool:
    """Run a trial here, and store its result. Return False if the store had it already."""
    if store.lookup(key):
        return False
    function, record = resolve_name(trial.function), dict[str, Any](poor=trial.crowded)
    arguments, started = json.loads(json.dumps(trial.arguments)), time.perf_counter()
    try:
        with ieee_floats():
            record["returned"] = function(store, run_until, **arguments)
    except (ChangedFileError, DamagedError, UnreachableError):  # They say nothing about the trial.
        raise
    except GraphKilnError as error:
        kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
        record["error"] = [kind.__name__, error.message, error.hint]
    text = json.dumps({"seconds": time.perf_counter() - started, **record})
    named = [each for each in re.findall(r'"([0-9a-f]{64})"', text) if store.holds([each])]
    if not store.lookup(key):  # Another run has ended first, and a search may have gone on from it.
        remember(key, Entry(store.put(text.encode()), tuple(named)), store)
    if not store.lookup(key):  # The stage would ask for it for ever.
        raise UnreachableError(
            f"A trial's result could not be kept in the store at {store.shown}.",
            hint="If GraphKiln's files were replaced while it ran, run it again.",
        )
    return True


def failed_trial(message: str) -> Trial:
    """Return a stand-in for a trial that was cut short. Under its key, it tells the stage why."""
    return Trial(f"{__name__}:_fail", {"message": message})


def _fail(store: Store, run_until: RunUntil, message: str) -> None:
    raise BuildError(message, "Raise the manifest's `limits`, or see the worker's log.")


def _find(keys: Iterable[Key], store: Store) -> dict[Key, TrialResult]:
    def read(key: Key) -> TrialResult | None:
        entry = store.lookup(key)
        return _decode(json.loads(store.get(entry.key))) if entry else None

    ordered = sorted(keys)
    results = map_in_threads(read, ordered, REQUESTS_AT_ONCE if store.remote else 1)
    return {key: result for key, result in zip(ordered, results, strict=True) if result}


def _decode(record: dict[str, Any]) -> TrialResult:
    if "error" in record:
        kind, message, hint = record["error"]
        record["error"] = getattr(errors, kind)(message, hint)
    return TrialResult(**record)
