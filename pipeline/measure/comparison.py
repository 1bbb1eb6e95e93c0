"""The compare stage: a built model beside its *baseline*, the one that it would replace.

It only finds figures. A schedule's gates decide what follows from them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import itemgetter

from graphkiln.pipeline.fingerprint import compiler_fingerprint
from graphkiln.pipeline.formats.conversions import load_converted
from graphkiln.pipeline.measure.stage import choose_feeds, load_for_timing, no_cpu_for, rounded
from graphkiln.pipeline.measure.timing import duel
from graphkiln.pipeline.request.baseline import Baseline, Comparison
from graphkiln.pipeline.request.request import Findings, Request, RunUntil
from graphkiln.pipeline.trials import Trial, Trials
from graphkiln.pipeline.verify.data import decode_arrays
from graphkiln.pipeline.verify.stage import verify_file
from graphkiln.runtime.errors import ModelError, VerificationError
from graphkiln.store import DamagedError, Key, Store

_ANY_ERROR = 1e30  # A tolerance must be finite.


def compare(
    artefact: Key, request: Request, store: Store, run_until: RunUntil, trials: Trials
) -> Findings:
    """Return `comparison`. A build is good whatever that says, and if it cannot be made."""
    baseline = request.baseline
    assert baseline
    found = Comparison()
    if baseline["max_slowdown"] is not None and not trials.cpu:
        found["untimed"] = no_cpu_for(artefact, store)
    elif baseline["max_slowdown"] is not None:
        found |= _compare_speed(artefact, baseline, baseline["max_slowdown"], request.data, trials)
    judged_by = compiler_fingerprint()[:12], request.data, request.metric
    if baseline["judges_error"] and tuple(baseline["judged_by"]) != judged_by:
        found |= _judge_anew(baseline, request, trials)
    return {"comparison": found or None}


def _compare_speed(
    artefact: Key, baseline: Baseline, limit: float, data: Key | None, trials: Trials
) -> Comparison:
    """A model that seems too slow is loaded and timed again. If the two differ, a third decides.

    No length of timing evens out where one load has happened to put the weights.
    """
    arguments = {"new": artefact, "old": baseline["artefact"], "data": data, "limit": limit}
    found: list[Comparison] = []
    for attempt in range(3):
        occasion = f"{baseline['occasion']}/{attempt}"
        trial = Trial(f"{__name__}:time_pair", arguments | {"occasion": occasion}, timed=True)
        [result] = trials.run([trial])
        if result.error:
            return {"untimed": result.error.message.rstrip(".")}
        found.append(result.value)
        if (result.value["slowdown"] > limit) == (attempt == 1):  # Fast at once, or slow twice.
            break
    found.sort(key=itemgetter("slowdown"))
    return found[(len(found) - 1) // 2] | {"measurements": len(found)}


def _judge_anew(baseline: Baseline, request: Request, trials: Trials) -> Comparison:
    """Two errors can be compared only if they were measured alike."""
    old = {"old": baseline["artefact"], "source": baseline["source"]}
    terms = {"data": request.data, "tolerance": request.tolerance, "metric": request.metric}
    [result] = trials.run([Trial(f"{__name__}:find_error", old | terms)])
    if result.error:
        return {"unjudged": result.error.message.rstrip(".")}
    found: Comparison = result.value
    return found


def time_pair(
    store: Store,
    run_until: RunUntil,
    new: Key,
    old: Key,
    data: Key | None,
    limit: float,
    occasion: str,
) -> Comparison:
    """Time two models on the new one's inputs, until it is clear whether it is over the limit."""
    with ExitStack() as stack:
        ours = load_for_timing(store.path(new), stack)
        with _reading_baseline():
            theirs = load_for_timing(store.path(old), stack)
        feeds = choose_feeds(ours, decode_arrays(store.get(data)) if data else {})
        result = duel(partial(ours.run, feeds), partial(theirs.run, feeds), 1 + limit)
    return {
        "slowdown": round(result.ratio - 1, 4),
        "ms": rounded(1e3 * result.ratio * result.holder_seconds),
        "baseline_ms": rounded(1e3 * result.holder_seconds),
    }


def find_error(
    store: Store,
    run_until: RunUntil,
    old: Key,
    source: Key,
    data: Key | None,
    tolerance: float | None,
    metric: str,
) -> Comparison:
    """Verify the baseline against its own source, on the terms of the new build."""
    arrays = decode_arrays(store.get(data)) if data else {}
    with _reading_baseline():
        path, model = store.path(old), load_converted(source, store)
        try:
            verdict = verify_file(path, model, store, arrays, tolerance, metric)
        except VerificationError:  # The new model, with a looser default, may still be far worse.
            verdict = verify_file(path, model, store, arrays, _ANY_ERROR, metric)
    if verdict.error is None or not verdict.verified:
        raise VerificationError(verdict.reason)  # Which is not kept: another machine may succeed.
    return {"baseline_error": verdict.error}


@contextmanager
def _reading_baseline() -> Iterator[None]:
    """Building again, which mends other damage, would not bring it back."""
    try:
        yield
    except DamagedError:
        raise ModelError("The store has lost or damaged it.", "Release a new build.") from None
