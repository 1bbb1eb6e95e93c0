"""One stage of one job: what it changes in the job's record, or why it failed."""

import math
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from graphkiln.pipeline import stages
from graphkiln.pipeline.verify.verdict import Verdict
from graphkiln.runtime.errors import GraphKilnError, UnreachableError
from graphkiln.store import DamagedError, Key, Store
from graphkiln.tasks.records import retention
from graphkiln.tasks.records.jobs import STAGE_NAMES, Failure, Spec

_TRIES = {"crash": 3, "store": 4, "damage": 3}
_PAUSE_SECONDS = {"store": 3}


@dataclass(frozen=True)
class Step:
    changes: dict[str, Any]  # To the fields of `Job`.
    cached: bool
    last: bool


@dataclass(frozen=True)
class Policy:
    """What to do about a failure."""

    tries: int  # This many failures of its kind end the job,
    pause: float
    failure: Failure  # with this error.


def request_of(spec: Spec) -> stages.Request:
    return stages.Request(
        spec.source, spec.options, spec.data, spec.tolerance, spec.verify, mode=spec.mode
    )


def take_step(stage: int, spec: Spec, previous: Key, store: Store) -> Step | Failure:
    name = STAGE_NAMES[stage]
    try:
        step = _take_step(stage, spec, previous, store.restricted(spec.mode))
        if step.last:
            retention.secure_model(step.changes.get("output", previous), store)
        return step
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


def find_step(spec: Spec, store: Store) -> Step | None:
    """Return as much of the job as the cache holds: its artefact, and perhaps its verdict."""
    result = stages.find_result(request_of(spec), store)
    if result is None:
        return None
    store.restricted(spec.mode).open_up([result.artefact])
    changes = {"output": result.artefact, "size": store.size(result.artefact)}
    changes |= _verdict_fields(result.verdict, spec)
    return Step(changes, cached=True, last=result.verdict is not None or not spec.verify)


def retry_policy(failure: Failure) -> Policy:
    tries = _TRIES.get(failure.kind, 1)
    if failure.kind == "crash":
        failure = replace(failure, message=f"Quarantined after {tries} crashes. {failure.message}")
    return Policy(tries, _PAUSE_SECONDS.get(failure.kind, 0), failure)


def _take_step(stage: int, spec: Spec, previous: Key, store: Store) -> Step:
    request = request_of(spec)
    if stage == len(stages.STAGES):
        return _verify(previous, spec, store)
    if stage == 0 and (found := find_step(spec, store)) and found.last:
        store.sync([found.changes["output"]])
        return found  # An identical job ended after this one was submitted.
    outcome = stages.run_stage(stages.STAGES[stage], previous, request, store)
    changes: dict[str, Any] = {"output": outcome.key}
    if not outcome.cached:
        changes["built"] = True
    builds = stages.STAGES[stage] is stages.BUILD
    if builds:
        store.open_up([outcome.key])
        if not spec.verify:
            store.sync([outcome.key])
        changes |= {"size": store.size(outcome.key), **_verdict_fields(None, spec)}
    return Step(changes, outcome.cached, last=builds and not spec.verify)


def _verify(artefact: Key, spec: Spec, store: Store) -> Step:
    """A job succeeds only with its model on the disk, to which it goes while it is verified."""
    request = request_of(spec)
    with ThreadPoolExecutor(1) as thread:
        synced = thread.submit(store.sync, [artefact])
        known = stages.find_verdict(artefact, request, store)
        verdict = known or stages.run_verify(artefact, request, store)
    synced.result()
    return Step(_verdict_fields(verdict, spec), cached=known is not None, last=True)


def _verdict_fields(verdict: Verdict | None, spec: Spec) -> dict[str, Any]:
    if verdict is None:
        return {} if spec.verify else {"unverified": "Verification was switched off."}
    fields: dict[str, Any] = {
        "verified": verdict.verified,
        "unverified": verdict.reason,
        "measured_on": verdict.measured_on,
    }
    if verdict.tolerance is not None:
        fields["tolerance"] = verdict.tolerance
    if verdict.error is not None and math.isfinite(verdict.error):
        fields["difference"] = verdict.error
    return fields
