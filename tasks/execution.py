"""One stage of one job, or one trial: what it changes in the job's record, or why it stopped."""

import math
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from graphkiln.pipeline import lookups, stages
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.request.request import Findings, Request
from graphkiln.pipeline.trials import Suspended
from graphkiln.runtime.container import read_description
from graphkiln.runtime.errors import BuildError, GraphKilnError, ModelError, UnreachableError
from graphkiln.store import DamagedError, Key, Store
from graphkiln.tasks.records import retention
from graphkiln.tasks.records.jobs import Awaited, Failure, Job, Spec, Work

_REQUEST_FIELDS = Request.__dataclass_fields__.keys()


@dataclass(frozen=True)
class StageResult:
    changes: dict[str, Any]  # To the fields of `Job`.
    cached: bool
    last: bool
    skips_to: str | None = None  # The next stage, if the cache has answered for several.


@dataclass(frozen=True)
class Suspension:
    trials: list[Awaited]


Outcome = StageResult | Suspension | Failure


def request_of(spec: Spec, cpu: str | None = None) -> Request:
    given = {name: value for name, value in vars(spec).items() if name in _REQUEST_FIELDS}
    return Request(**given, cpu=cpu or "")


def run_work(work: Work, store: Store) -> Outcome:
    name = work.stage
    try:
        return _run_work(work, store)
    except DamagedError as error:
        return Failure(name, error.message, error.hint, "damage")
    except UnreachableError as error:
        return Failure(name, error.message, error.hint, "store")
    except GraphKilnError as error:
        return Failure(name, error.message, error.hint)
    except MemoryError:
        hint = "Give the worker more memory, or use smaller shapes."
        return Failure(name, "The worker ran out of memory.", hint, "memory")
    except OSError as error:
        hint = "Check the worker's machine, and the room in its folder for temporary files."
        return Failure(name, f"The worker's system failed: {error}.", hint, "store")
    except Exception as error:
        traceback.print_exc()
        hint = "This is a fault in GraphKiln. Please report it, with what `graphkiln logs` shows."
        return Failure(name, f"{type(error).__name__}: {error}", hint, "bug")


def find_cached(request: Request, store: Store) -> StageResult | None:
    """Return as much of a job as the cache holds: its artefact, and perhaps its verdict."""
    result = lookups.find_result(request, store)
    if result is None:
        return None
    changes = _publish(result.artefact, request, store) | _job_fields(result.findings)
    if result.next_stage:
        changes |= _narrower_target(result.artefact, request, store)
    return StageResult(changes, True, not result.next_stage, result.next_stage)


def _run_work(work: Work, store: Store) -> StageResult | Suspension:
    request, restricted = request_of(work.spec, work.cpu), store.restricted(work.spec.mode)
    if work.trial:
        key, trial = work.trial
        return StageResult({}, cached=not stages.run_trial(trial, key, restricted), last=False)
    try:
        result = _run_job_stage(work.stage, request, work.input, restricted)
    except Suspended as suspended:
        return _suspension(work.stage, request, suspended)
    if result.last:
        retention.secure_model(result.changes.get("output", work.input), store)
    return result


def _suspension(name: str, request: Request, suspended: Suspended) -> Suspension:
    """Say where each trial is to run. One that needs no target still prefers the job's."""
    if not stages.STAGES[name].runs_model:
        raise DamagedError("The store has lost what an earlier stage found.", "Submit again.")
    target, awaited = request.options["target"], []
    for key, trial in suspended.missing.items():
        if trial.target == target and not request.cpu:
            raise BuildError(
                f"This build must run the model, and no worker's CPU runs {trial.target}.",
                hint="Start a worker on such a machine, and retry the batch. Or leave out what "
                "times the model, such as `tune` or `precision: auto`.",
            )
        if trial.timed or stages.follows_build(name):  # The model may be for the target's base.
            on = request.cpu or None
        else:
            on = trial.target or (target if request.cpu else None)
        awaited.append(Awaited(key, trial, on))
    return Suspension(awaited)


def _run_job_stage(name: str, request: Request, previous: Key, store: Store) -> StageResult:
    last = stages.route(request)[-1]
    if name == stages.CHECK.name and (found := find_cached(request, store)) and found.last:
        store.sync([found.changes["output"]])
        return found  # An identical job ended after this one was submitted.
    if stages.follows_build(name):
        # A job succeeds only with its model on the disk, to which it goes meanwhile.
        with ThreadPoolExecutor(1) as thread:
            synced = thread.submit(store.sync, [previous])
            outcome = stages.run_stage(name, previous, request, store)
        synced.result()
        return StageResult(_job_fields(outcome.findings), outcome.cached, name == last)
    outcome = stages.run_stage(name, previous, request, store)
    changes: dict[str, Any] = {"output": outcome.key}
    if not outcome.cached:
        changes["built"] = True
    if name == stages.BUILD.name:
        changes |= _publish(outcome.key, request, store)
        if name == last:
            store.sync([outcome.key])
        else:
            changes |= _narrower_target(outcome.key, request, store)
    return StageResult(changes, outcome.cached, name == last)


def _publish(artefact: Key, request: Request, store: Store) -> dict[str, Any]:
    """Let in those who may read the source, and return what a job records of its model."""
    store.restricted(request.mode).open_up([artefact])
    unverified = {} if request.verify else {"unverified": "Verification was switched off."}
    choices = lookups.find_choices(artefact, request, store)
    measured = _job_fields({"plan": lookups.find_plan(request, store), "choices": choices})
    return {"output": artefact, "size": store.size(artefact), **unverified, **measured}


def _narrower_target(artefact: Key, request: Request, store: Store) -> dict[str, Any]:
    """A model with no use for its target's extensions runs on more workers than the target does."""
    base = find_target(request.options["target"]).base
    with suppress(DamagedError, ModelError):  # That is for the next stage to find.
        if base and read_description(store.path(artefact)).target == base.name:
            return {"built_for": base.name}
    return {}


def _job_fields(findings: Findings) -> dict[str, Any]:
    """A record is strict JSON, and leaves out what is unknown."""
    return {
        name: value
        for name, value in findings.items()
        if name in Job.__dataclass_fields__
        and (math.isfinite(value) if isinstance(value, float) else value is not None)
    }
