"""Measure the farm, with a real Redis and real workers: python -m benchmarks.farm SUITE"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import graphkiln
from benchmarks.corpus import EVERY_MODEL, MODELS
from benchmarks.farm_rig import Rig, blocking_options, open_rig, until, warm_store, write_model
from benchmarks.report import Report, describe_machine, times
from graphkiln.pipeline import stages
from graphkiln.pipeline.request.request import Request
from graphkiln.store import open_store
from graphkiln.tasks.execution import request_of
from graphkiln.tasks.manifest.expansion import expand_manifest
from graphkiln.tasks.submission import prepare_jobs
from graphkiln.workers.isolation import preload_compiler


def scale(folder: Path) -> None:
    """Submit 10,000 distinct models, then a one-job batch, then 100,000 jobs."""
    for seed in range(10_000):
        write_model(folder / f"many/m{seed}.onnx", seed)
    costs = []
    for profiles in (1, 10):
        with open_rig(folder / f"farm{profiles}") as rig:
            warm_store(rig.folder / "store")
            variants = {f"p{n}": {"dims": {"batch": n + 1}} for n in range(profiles)}
            manifest = rig.manifest([{"path": str(folder / "many/*.onnx"), "profiles": variants}])
            empty, jobs = _used_memory(rig), 10_000 * profiles
            submitting, status = _timed(lambda: rig.run("submit", manifest))  # noqa: B023
            assert status["counts"]["queued"] == jobs
            memory = (_used_memory(rig) - empty) / jobs
            asking = [_time_status(rig, status["batch"], *form) for form in ([], ["--json"])]
            print(
                f"{jobs:,} jobs: submit {submitting:.1f} s, status {asking[0]:.2f} s "
                f"(as JSON {asking[1]:.2f} s), Redis {memory / 1000:.2f} kB a job"
            )
            costs.append(np.array([submitting / jobs, max(asking) / jobs, memory]))
            _overtake(rig, status["batch"])
    ratios = ", ".join(f"{ratio:.2f}x" for ratio in costs[1] / costs[0])
    print(f"Cost per job at 100,000 against 10,000 (submit, status, memory): {ratios}")


def throughput(folder: Path, rounds: int = 3, count: int = 200) -> None:
    """Build 200 small models with one slot and with two, beside a plain loop on as many cores."""
    template = warm_store(folder / "template")
    times: dict[tuple[str, int], list[float]] = {}
    preload_compiler()
    for turn in range(rounds):
        for slots in (1, 2):
            for name, build in (("loop", _build_in_a_loop), ("farm", _build_on_the_farm)):
                with open_rig(folder / f"{name}{slots}-{turn}") as rig:
                    warm_store(rig.folder / "store", like=template)
                    seconds = build(rig, rig.manifest(range(count)), slots)
                times.setdefault((name, slots), []).append(seconds)
    median = {case: statistics.median(seconds) for case, seconds in times.items()}
    for slots in (1, 2):
        loop, farm = median["loop", slots], median["farm", slots]
        print(f"{slots} at a time: loop {loop:.1f} s, farm {farm:.1f} s: {farm / loop:.2f}x")
    for name in ("farm", "loop"):
        print(f"{name}: two give {median[name, 1] / median[name, 2]:.2f}x the throughput of one")


def search(folder: Path, name: str = "minilm") -> Report:
    """Search for a model's precision with one slot on one core, and with two on two."""
    model, report, seconds = EVERY_MODEL[name], Report(), []
    entry = {"path": str(model.path), "shapes": model.shapes, "data": str(model.data_path())}
    budget = {"precision": "auto", "metric": "cosine", "tolerance": 0.005, "verify": False}
    cores, template = sorted(os.sched_getaffinity(0)), folder / "template"
    # Another shape leaves the kernels in the store, and no trial's result.
    short = model.resized(1, 16) if "input_ids" in model.shapes else model.resized(0, 2)
    given = {"shapes": short.shapes, "data": short.feed(), "options": {"calibrate": True}}
    with mock.patch.dict(os.environ, GRAPHKILN_STORE=str(template)):
        graphkiln.compile(model.path, folder / "short", precision="int8", verify=False, **given)
    report.table("model", "slots", "s", "trials", "their s", "speed-up", first_width=10)
    for slots in (1, 2):
        with open_rig(folder / f"farm{slots}") as rig:
            warm_store(rig.folder / "store", like=template)
            os.sched_setaffinity(0, cores[:slots])  # Or one slot's clang would take both.
            rig.start_worker("-c", str(slots))
            os.sched_setaffinity(0, cores)
            manifest = rig.manifest([entry], defaults=budget)
            took, batch = _timed(partial(_submit_and_wait, rig, manifest))
            trials, metrics = rig.ledger.summary(batch).trials_done, rig.ledger.metrics()
        seconds.append(took)
        figures = f"{took:.1f}", trials, f"{metrics['trial seconds']:.1f}", times(seconds[0] / took)
        report.row(name, slots, *figures)
    return report


def cached(folder: Path) -> None:
    """Build 1,000 jobs, and submit them again. Also Redis's cost for each job that is built."""
    with open_rig(folder) as rig:
        warm_store(folder / "store")
        manifest = rig.manifest(range(1000))
        rig.start_worker("-c", "2")
        empty, idle = _used_memory(rig), _redis_cpu(rig)
        time.sleep(10)
        busy = _redis_cpu(rig)
        first, batch = _timed(lambda: _submit_and_wait(rig, manifest))
        print(
            f"Built in {first:.0f} s. Redis, for each job: {_redis_cpu(rig) - busy:.2f} ms of CPU, "
            f"{(_used_memory(rig) - empty) / 1e6:.2f} kB kept. "
            f"For an idle worker: {(busy - idle) * 100:.2f} ms a second."
        )
        again, status = _timed(lambda: rig.run("submit", manifest, "--wait"))
        assert rig.ledger.summary(batch).state == "succeeded" and status["counts"]["cached"] == 1000
        print(f"Unchanged, it is answered from the cache in {again:.2f} s.")


def recovery(folder: Path) -> None:
    """Kill a worker in the middle of a stage. Then let the stage outlast six leases."""
    with open_rig(folder) as rig:
        warm_store(folder / "store")
        workers = [rig.start_worker() for _ in range(3)]
        manifest = rig.manifest([{"path": 0, "options": blocking_options(folder / "gate")}])
        batch = rig.run("submit", manifest)["batch"]
        verifying = "running", "verify"
        until(lambda: ((job := rig.ledger.jobs(batch)[0]).state, job.stage_name) == verifying)
        victim = next(worker for worker in workers if (me := rig.entry(worker)) and me.jobs)
        (before,) = rig.ledger.jobs(batch)
        victim.kill()
        gap, _ = _timed(lambda: until(lambda: rig.ledger.jobs(batch)[0].worker != before.worker))
        print(f"The job restarted on another worker {gap:.1f} s after kill -9.")
        time.sleep(60)
        (folder / "gate").unlink()
        rig.await_end(batch)
        (job,), (events,) = rig.ledger.jobs(batch), rig.events(batch)
        longest = max(event.seconds or 0 for event in events)
        print(f"Its stage then took {longest:.0f} s; runs: {job.attempts - 1}; {job.state}.")


def corpus(folder: Path) -> None:
    """Build the corpus in one batch with two workers, and submit it again."""
    with open_rig(folder) as rig:
        models: list[dict[str, Any]] = []
        for model in MODELS.values():
            models.append({"path": str(model.path), "shapes": model.shapes})
            if any(each.value is not None for each in model.inputs):
                np.savez(folder / f"{model.name}.npz", **model.feed())
                models[-1]["data"] = f"{model.name}.npz"
        manifest = rig.manifest(models)
        for _ in range(2):
            rig.start_worker()
        first, status = _timed(lambda: rig.run("submit", manifest, "--wait"))
        timelines = rig.events(status["batch"])
        for job, events in zip(rig.ledger.jobs(status["batch"]), timelines, strict=True):
            seconds, peak = (
                sum(e.seconds or 0 for e in events),
                max([0, *(e.memory or 0 for e in events)]),
            )
            result = job.error or ("verified" if job.verified else job.unverified)
            print(
                f"{job.spec.model:22} {seconds:6.1f} s, peak {peak / 1e6:5.0f} MB, "
                f"planned {job.memory / 1e6:5.0f} MB: {result}"
            )
        busy = {event.worker for events in timelines for event in events} - {""}
        print(f"{json.dumps(status['counts'])} in {first:.0f} s, by {len(busy)} workers.")
        again, status = _timed(lambda: rig.run("submit", manifest, "--wait"))
        print(f"Again: {status['counts']['cached']} cached, in {again:.1f} s.")


def _overtake(rig: Rig, large: str) -> None:
    rig.start_worker("-c", "2")
    until(lambda: rig.ledger.summary(large).ended >= 10)
    small = rig.run("submit", rig.manifest([20_000], "small"))["batch"]
    rig.await_end(small)
    (job,), sent = rig.ledger.jobs(small), rig.ledger.summary(small).submitted
    cancelling, _ = _timed(lambda: rig.command("cancel", large).check_returncode())
    assert job.started
    ahead = sum(sent < (other.started or 0) < job.started for other in rig.ledger.jobs(large))
    print(
        f"  a one-job batch started after {job.started - sent:.2f} s, with {ahead} of the large "
        f"one's jobs starting meanwhile; cancel {cancelling:.1f} s"
    )


def _build_on_the_farm(rig: Rig, manifest: Path, slots: int) -> float:
    rig.start_worker("-c", str(slots))
    return _timed(lambda: _submit_and_wait(rig, manifest))[0]


def _submit_and_wait(rig: Rig, manifest: Path) -> str:
    """Submit from this process, which like the loop has its imports done."""
    with rig.environment():
        status = graphkiln.submit(manifest).wait()
    assert status["state"] == "succeeded" and not status["counts"]["cached"], status["failures"]
    return str(status["batch"])


def _build_in_a_loop(rig: Rig, manifest: Path, slots: int) -> float:
    location = rig.settings["GRAPHKILN_STORE"]

    def build() -> None:
        jobs = prepare_jobs(expand_manifest(manifest), open_store(location))
        work = [(request_of(job.spec), location) for job in jobs]
        with multiprocessing.get_context("fork").Pool(slots) as pool:
            pool.starmap(_build_one, work, chunksize=5)

    return _timed(build)[0]


def _build_one(request: Request, location: str) -> None:
    assert not stages.run_request(request, open_store(location)).cached


def _time_status(rig: Rig, batch: str, *form: str) -> float:
    def ask() -> None:
        assert rig.command("status", batch, *form, stdout=subprocess.DEVNULL).returncode == 0

    return statistics.median(_timed(ask)[0] for _ in range(3))


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def _used_memory(rig: Rig) -> int:
    return int(rig.ledger.redis.info("memory")["used_memory"])


def _redis_cpu(rig: Rig) -> float:
    info = rig.ledger.redis.info("cpu")
    return float(info["used_cpu_sys"] + info["used_cpu_user"])


SUITES = {suite.__name__: suite for suite in (scale, throughput, search, cached, recovery, corpus)}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.farm",
        description=__doc__,
        epilog="\n".join(f"  {name:12}{suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--write", action="store_true", help="Put search's table into the docs.")
    parser.add_argument("--model", choices=EVERY_MODEL, help="For search, in place of minilm.")
    asked = parser.parse_args()
    if (asked.write or asked.model) and asked.suite != "search":
        parser.error("Only search takes --write and --model.")
    given = [asked.model] if asked.model else []
    with tempfile.TemporaryDirectory() as folder:
        report = SUITES[asked.suite](Path(folder), *given) or Report()
    report.say(describe_machine(["celery"]))
    if asked.write:
        report.write("farm-search")


if __name__ == "__main__":
    main()
