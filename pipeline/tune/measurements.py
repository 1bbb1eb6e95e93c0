"""The trials of a tuning. A *variant* is a stored request, since its options can be long."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphkiln.pipeline import bank
from graphkiln.pipeline.build.driver import is_listed
from graphkiln.pipeline.build.plan import Plan
from graphkiln.pipeline.build.stage import Build
from graphkiln.pipeline.codegen.schedule.tasks import step_of
from graphkiln.pipeline.engines.cpu.chooser import Decision
from graphkiln.pipeline.formats.reference import Arrays
from graphkiln.pipeline.measure.stage import feeds_of_each_gear, load_for_timing
from graphkiln.pipeline.measure.timing import profile_in_turns
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.request.request import Request, RunUntil
from graphkiln.pipeline.verify.data import decode_arrays
from graphkiln.runtime.arrays import Array
from graphkiln.runtime.atomic import PRIVATE
from graphkiln.store import Key, Store

Json = dict[str, Any]
TaskNumbers = dict[str, list[int]]
"""A gear's tasks, by the problem whose time they count for."""
_Seconds = defaultdict[str, float]  # By problem, and of the `_WHOLE` model.
_WHOLE = ""

_RACE_SECONDS = 0.4  # For each gear and load.
_ROUNDS_PER_LOAD = 4  # Where its memory lies makes one load of a file faster than another.


def recall(
    store: Store, run_until: RunUntil, variant: Key, snapshot: Key | None, cpu: str, scope: str
) -> Json:
    """Fix what the bank knows by now, so that the tuning goes the same way each time it starts."""
    request = _request(variant, store)
    live = bank.Bank(store.files).read(request.options["target"])
    records = bank.of_cpu(bank.merge(live, bank.load_snapshot(snapshot, store)), cpu)
    model = run_until("fusion", request, store) if scope == "model" else ""
    known = [record for record in records if record.model == model]
    return {"model": model, "bank": bank.save_snapshot(known, store)}


def survey(store: Store, run_until: RunUntil, variant: Key, snapshot: Key | None) -> Json:
    """List the problems that have a choice, and their tasks. Nothing is compiled."""
    build = _plan(replace(_request(variant, store), bank=snapshot), store, run_until)
    problems: Json = {}
    for decision in build.chooser.decisions:
        if len(decision.offered) > 1:
            facts = {"chosen": decision.chosen, "offered": decision.offered, "within": []}
            problems.setdefault(decision.problem, facts)["within"] += decision.within
    tasks = [_task_numbers(plan, build.chooser.decisions) for plan in build.plans]
    return {"problems": problems, "tasks": store.put(json.dumps(tasks).encode())}


def build_variant(store: Store, run_until: RunUntil, variant: Key) -> Key:
    return run_until("build", _request(variant, store), store)


def race(
    store: Store, run_until: RunUntil, holder: Key, tasks: Key, challenger: Key, rounds: int
) -> Json:
    """Time a variant in turns with a built model, whose `tasks` a survey has listed.

    Return its speedup in each round, in all and by problem. The variant's file is not kept.
    """
    request = _request(challenger, store)
    build = _plan(request, store, run_until)
    ours = [_task_numbers(plan, build.chooser.decisions) for plan in build.plans]
    numbers = json.loads(store.get(tasks)), ours
    data = decode_arrays(store.get(request.data)) if request.data else {}
    seconds: list[list[_Seconds]] = []
    with build.chunks() as chunks, store.folder.draft(chunks, PRIVATE) as draft:
        paths = store.path(holder), Path(draft)
        while left := rounds - len(seconds):
            seconds += _time_one_load(paths, numbers, data, min(left, _ROUNDS_PER_LOAD))
    speedups = {
        key: [before[key] / after[key] if after[key] else 0.0 for before, after in seconds]
        for key in sorted({_WHOLE}.union(*seconds[0]))
    }
    return {"whole": speedups.pop(_WHOLE), "problems": speedups}


def _time_one_load(
    paths: Sequence[Path], numbers: Sequence[Sequence[TaskNumbers]], data: Arrays, rounds: int
) -> list[list[_Seconds]]:
    """Return the seconds by round and model, over all gears. A round has two runs or more."""
    seconds: list[list[_Seconds]] = [[defaultdict(float) for _ in paths] for _ in range(rounds)]
    with ExitStack() as stack:
        models = [load_for_timing(path, stack) for path in paths]
        entries = [gear.entry for gear in models[0].description.gears]
        for feeds in feeds_of_each_gear(models[0], data):
            profiles = profile_in_turns(models, feeds, _RACE_SECONDS, min_runs=max(3, 2 * rounds))
            gear = entries.index(profiles[0].gear.entry)
            for side, profile in enumerate(profiles):
                for totals, part in zip(seconds, profile.split(rounds), strict=True):
                    _charge(totals[side], part.seconds(), numbers[side][gear])
    return seconds


def _charge(totals: _Seconds, by_task: Array, numbers: TaskNumbers) -> None:
    totals[_WHOLE] += float(by_task.sum())
    for problem, own in numbers.items():
        totals[problem] += float(by_task[own].sum())


def _request(variant: Key, store: Store) -> Request:
    return Request(**json.loads(store.get(variant)))


def _plan(request: Request, store: Store, run_until: RunUntil) -> Build:
    program, options = run_until("fusion", request, store), parse_options(request.options)
    return Build(program, options, store, request.tolerance, request.metric, request.bank)


def _task_numbers(plan: Plan, decisions: Iterable[Decision]) -> TaskNumbers:
    """A problem is charged with its own kernels, and with all the loops that serve its node."""
    kernels: dict[object, set[str]] = {}
    nodes: dict[object, set[str]] = {}
    for decision in decisions:
        nodes.setdefault(decision.node, set()).add(decision.problem)
        for step in decision.steps:
            kernels.setdefault(step, set()).add(decision.problem)
    numbers: TaskNumbers = {}
    for number, task in enumerate(filter(is_listed, plan.tasks)):
        served = {problem for node in task.nodes for problem in nodes.get(node, ())}
        for problem in sorted(kernels.get(step_of(task), served)):
            numbers.setdefault(problem, []).append(number)
    return numbers
