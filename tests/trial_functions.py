"""Trials for tests. Each notes its run in a file, so that a test can tell what ran, and where."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from graphkiln.pipeline.trials import Trial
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


def searching(folder, *rounds):
    """Return the variables of a process whose search stage asks for these trials."""
    (folder / "sitecustomize.py").write_text(
        f"import graphkiln.pipeline.search.stage as stage, {__name__} as ours\n"
        "stage.search = ours.search"
    )
    given = [[{"log": str(folder / "runs"), **one} for one in trials] for trials in rounds]
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path]), "ROUNDS": json.dumps(given)}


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
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "bug":
        raise KeyError(number)
    return {"square": number**2, "object": store.put(b"square of %d" % number)}
