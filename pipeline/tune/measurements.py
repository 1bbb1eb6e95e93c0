"""The trials of a tuning. A *variant* is a stored request, since its options can be long."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from graphkiln.pipeline import bank
from graphkiln.pipeline.build.driver import is_listed
from graphkiln.pipeline.build.plan import Plan
from graphkiln.pipeline.build.stage import Build
from graphkiln.pipeline.codegen.schedule.tasks import step_of
from graphkiln.pipeline.engines.cpu.chooser import Decision
from graphkiln.pipeline.formats.reference import Arrays
from graphkiln.pipeline.measure.bench import inputs_for_gear
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.request.request import Request, RunUntil
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.data import decode_arrays
from graphkiln.pipeline.verify.samples import Samples
from graphkiln.runtime import Model, load
from graphkiln.runtime.atomic import PRIVATE
from graphkiln.runtime.model import keep_dumps_as_outputs, time_tasks
from graphkiln.runtime.signature import is_loose
from graphkiln.store import Key, Store

Json = dict[str, Any]
TaskNumbers = dict[str, list[int]]
"""A gear's tasks, by the problem whose time they count for."""

_RACE_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 0.4, 3, 100
_WARMS_UP_SECONDS = 0.02  # A shorter run would notice that the other model has taken the caches.
_QUANTILE = 0.25  # Whatever else the machine does can only add to a time.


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
    store: Store, run_until: RunUntil, holder: Key, tasks: Key, challenger: Key, effort: int
) -> Json:
    """Time a variant in turns with a built model, whose `tasks` a survey has listed.

    Return both models' seconds, in all and by problem. The variant's file is not kept.
    """
    request = _request(challenger, store)
    build = _plan(request, store, run_until)
    theirs: list[TaskNumbers] = json.loads(store.get(tasks))
    whole, by_problem = np.zeros(2), dict[str, Any]()
    with ExitStack() as stack:
        with build.chunks() as chunks, store.folder.draft(chunks, PRIVATE) as draft:
            paths = store.path(holder), draft
            models = [stack.enter_context(load(path, threads=1)) for path in paths]
        for model in models:
            keep_dumps_as_outputs(model)
        for feeds in _feeds(models[0], request, store):
            gear, times = _take_turns(models, feeds, effort)
            numbers = theirs[gear], _task_numbers(build.plans[gear], build.chooser.decisions)
            whole += [each.sum() for each in times]
            for problem in numbers[0].keys() | numbers[1].keys():
                pair = [
                    t[own.get(problem, [])].sum() for t, own in zip(times, numbers, strict=True)
                ]
                by_problem[problem] = by_problem.get(problem, 0) + np.array(pair)
    problems = {problem: pair.tolist() for problem, pair in sorted(by_problem.items())}
    return {"whole": whole.tolist(), "problems": problems}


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


def _feeds(model: Model, request: Request, store: Store) -> Iterator[Arrays]:
    """Yield inputs for each gear that was asked for: the data's first batch, or generated ones."""
    gears, data = model.description.gears, request.data and decode_arrays(store.get(request.data))
    samples = Samples(data or {}, gears, bool(request.options.get("calibrate")))
    for gear in gears:
        if not is_loose(gear):
            given = next((batch.arrays for batch in samples.batches(gear)), {})
            yield inputs_for_gear(model, gear, given, inputs.sizes_from(gear, given) or {})


def _take_turns(models: Sequence[Model], feeds: Arrays, effort: int) -> tuple[int, list[Any]]:
    """Return the gear that ran, and for each model its tasks' seconds."""
    for model in models:  # The first run pays for page faults.
        gear, tallies = time_tasks(model, feeds)
    is_short = tallies[:, 1].sum() < 1e9 * _WARMS_UP_SECONDS
    runs: list[list[Any]] = [[] for _ in models]
    deadline = time.perf_counter() + effort * _RACE_SECONDS
    for round_ in range(effort * _MOST_ROUNDS):
        if round_ >= effort * _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for model, own in zip(models, runs, strict=True):
            if is_short:
                model.run(feeds)
            own.append(time_tasks(model, feeds)[1][:, 1] / 1e9)
    number = [each.entry for each in models[0].description.gears].index(gear.entry)
    return number, [np.quantile(own, _QUANTILE, axis=0, method="lower") for own in runs]
