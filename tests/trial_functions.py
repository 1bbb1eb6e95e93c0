"""Trials for tests. Each notes its run in a file, so that a test can tell what ran, and where."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from pkgutil import resolve_name

from graphkiln.pipeline.request.faults import OptionsError
from graphkiln.pipeline.trials import Trial, results
from graphkiln.runtime.errors import InputError


def trial(log, number, timed=False, target=None, **more):
    return Trial(f"{__name__}:square", {"log": str(log), "number": number, **more}, timed, target)


def search(source, request, store, run_until, trials):
    """Stands in for the search stage. ROUNDS lists each round's trials."""
    for given in json.loads(os.environ["ROUNDS"]):
        for result, keywords in zip(
            trials.run([trial(**one) for one in given]), given, strict=True
        ):
            assert result.value["square"] == keywords["number"] ** 2
    return {}


def customised(folder, code):
    """Return the variables of a process that runs this code as it starts."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def note_real_trials(log, stalls_at):
    """Note each trial that starts in this process or its forks, and let one of them hang."""

    def resolve(name):
        def run(store, run_until, **arguments):
            with Path(log).open("a") as file:
                file.write(json.dumps(json.dumps([name, arguments], sort_keys=True)) + "\n")
            if len(runs(log)) == stalls_at:
                signal.pause()
            return resolve_name(name)(store, run_until, **arguments)

        return run

    results.resolve_name = resolve


def searching(folder, *rounds):
    """Return the variables of a process whose search stage asks for these trials."""
    code = (
        f"import graphkiln.pipeline.search.stage as stage, {__name__} as ours\n"
        "stage.search = ours.search"
    )
    given = [[{"log": str(folder / "runs"), **one} for one in trials] for trials in rounds]
    return customised(folder, code) | {"ROUNDS": json.dumps(given)}


def runs(log):
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    return [json.loads(line) for line in lines]


def square(store, run_until, log, number, fault=None, waits_for=None):
    with Path(log).open("a") as file:
        cpus = sorted(os.sched_getaffinity(0))
        file.write(json.dumps({"number": number, "pid": os.getpid(), "cpus": cpus}) + "\n")
    while waits_for and not Path(waits_for).exists():
        time.sleep(0.01)
    if fault == "error":
        raise InputError("It does not fit.", "Give another.")
    if fault == "options":
        raise OptionsError("There is no such node.", "Name another.")
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "bug":
        raise KeyError(number)
    return {"square": number**2, "object": store.put(b"square of %d" % number)}
