"""Run batches while everything around them fails, and check every model that is delivered.

python -m benchmarks.farm_faults [--jobs 1000] [--faults 100] [--seed 1]
"""

import argparse
import json
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import psutil
import redis

import graphkiln
from benchmarks.farm_rig import (
    GRAPHKILN,
    Pair,
    Process,
    Rig,
    crashing_options,
    descendants,
    open_replicated_rig,
    perceptron,
    signal_family,
    until,
    warm_store,
)
from graphkiln.runtime.errors import UnreachableError

WORKERS = 3
CLIENTS = 2
JOBS_PER_BATCH = 100
JOBS_PER_POISON = 80
FREEZE_SECONDS = 14  # Longer than a lease, so that the frozen worker wakes up fenced out.
SIZES = 8, 16, 4  # The same for all models, so that their C is compiled once.


class Source:
    """A model's file, and all that it has ever held."""

    def __init__(self, folder: Path, number: int) -> None:
        self.number, self.path = number, folder / f"m{number}.onnx"
        self.is_poison = number % JOBS_PER_POISON == JOBS_PER_POISON // 8
        self.versions: list[bytes] = []
        self._lock = threading.Lock()
        self.rewrite()

    def rewrite(self) -> None:
        """Save a new version in place: over the old bytes, or after emptying the file."""
        with self._lock:
            self.versions.append(perceptron([self.number, len(self.versions)], SIZES))
            with self.path.open("wb" if len(self.versions) % 2 else "r+b") as file:
                file.write(self.versions[-1])


class Havoc:
    """Keeps three workers running, as a container runtime would, and does the farm harm."""

    def __init__(self, rig: Rig[Pair], sources: Sequence[Source], seed: int) -> None:
        self.rig, self.sources, self.chance = rig, sources, random.Random(seed)
        self.workers = [rig.start_worker(wait=False) for _ in range(WORKERS)]
        self.collectors: list[Process] = []
        self.frozen: dict[Process, float] = {}
        self.done: Counter[str] = Counter()
        self.kinds: list[Callable[[Process], object]] = []
        for worker in self.workers:
            rig.await_worker(worker)

    def strike(self) -> None:
        """Do the next fault of a shuffled round, so that every kind has its turn."""
        if not self.kinds:
            self.kinds = [self.kill_worker, self.kill_celery, self.kill_pool, self.kill_stage]
            self.kinds += [self.freeze, self.terminate, self.restart_redis, self.fail_over]
            self.kinds += [self.collect, self.rewrite_sources]
            self.chance.shuffle(self.kinds)
        victims = [w for w in self.workers if w not in self.frozen and self._is_busy(w)]
        if victims:
            with suppress(IndexError, psutil.NoSuchProcess):  # It missed: the next strike retries.
                self.kinds[-1](self.chance.choice(victims))
                self.done[self.kinds.pop().__name__] += 1

    def tend(self) -> None:
        for worker, end in list(self.frozen.items()):
            if time.monotonic() > end:
                signal_family(worker.pid, signal.SIGCONT)
                del self.frozen[worker]
        self.workers = [
            worker if worker.poll() is None else self.rig.start_worker(wait=False)
            for worker in self.workers
        ]

    def kill_worker(self, worker: Process) -> None:
        worker.kill()

    def kill_celery(self, worker: Process) -> None:
        descendants(worker.pid, 1)[0].kill()

    def kill_pool(self, worker: Process) -> None:
        descendants(worker.pid, 2)[0].kill()

    def kill_stage(self, worker: Process) -> None:
        descendants(worker.pid, 3)[0].kill()

    def freeze(self, worker: Process) -> None:
        signal_family(worker.pid, signal.SIGSTOP)
        self.frozen[worker] = time.monotonic() + FREEZE_SECONDS

    def terminate(self, worker: Process) -> None:
        worker.terminate()

    def restart_redis(self, worker: Process) -> None:
        self.rig.redis.primary.kill()
        time.sleep(self.chance.uniform(0, 2))
        self.rig.redis.primary.start()

    def fail_over(self, worker: Process) -> None:
        self.rig.redis.fail_over()

    def collect(self, worker: Process) -> None:
        everything = "--max-size", "0", "--min-age", "0"
        self.collectors.append(self.rig.start(*GRAPHKILN, "cache", "gc", *everything))

    def rewrite_sources(self, worker: Process) -> None:
        for source in self.chance.sample(self.sources, len(self.sources) // 10):
            source.rewrite()

    def _is_busy(self, worker: Process) -> bool:
        with suppress(redis.RedisError):
            entry = self.rig.entry(worker)
            return bool(entry and entry.jobs and not entry.draining)
        return False


def fault_run(folder: Path, jobs: int, faults: int, seed: int) -> tuple[Counter[str], list[str]]:
    """Return the faults that were done, and whatever the farm got wrong. It needs a warm store."""
    with ThreadPoolExecutor(CLIENTS) as clients, open_replicated_rig(folder) as rig:
        (folder / "models").mkdir()
        sources = [Source(folder / "models", number) for number in range(jobs)]
        havoc, poison = Havoc(rig, sources, seed), crashing_options(folder)
        shares = [sources[n : n + JOBS_PER_BATCH] for n in range(0, jobs, JOBS_PER_BATCH)]
        runs = [clients.submit(_submit_and_fetch, rig, share, poison) for share in shares]

        def step() -> bool:
            havoc.tend()
            ended = sum(batch.ended for batch in rig.ledger.batches(jobs))
            # The faults are spread over the jobs, not over time, to suit a machine of any speed.
            if havoc.done.total() < min(faults, faults * (ended + 1) / (0.8 * jobs)):
                havoc.strike()
            return all(run.done() for run in runs)

        until(step, seconds=300 + 5 * jobs, pause=0.1)
        outputs = [run.result() for run in runs]
        wrong = ["cache gc failed" for collector in havoc.collectors if collector.wait()]
        for share, output in zip(shares, outputs, strict=True):
            wrong += _complaints(rig, share, output)
        totals = rig.ledger.metrics()
        print({name: int(totals[name]) for name in totals if name.startswith(("jobs", "retries"))})
        return havoc.done, wrong


def _submit_and_fetch(rig: Rig[Pair], share: Sequence[Source], poison: dict[str, Any]) -> Path:
    """Be a user whose files change during the submit. Return the folder that was delivered."""
    name = f"from{share[0].number}"
    models = [{"path": str(one.path), "options": poison if one.is_poison else {}} for one in share]
    manifest, submitted = rig.manifest(models, name), threading.Event()

    def keep_rewriting() -> None:
        chance = random.Random(name)
        while not submitted.wait(0.01):
            chance.choice(share[::10]).rewrite()

    threading.Thread(target=keep_rewriting, daemon=True).start()
    try:
        batch = _command(rig, "submit", manifest)["batch"]
    finally:
        submitted.set()
    _command(rig, "wait", batch, "-o", rig.folder / name)
    return rig.folder / name


def _command(rig: Rig[Pair], *arguments: object) -> Any:
    """Run a command, again if it happens to start or end while Redis is away."""
    for _ in range(10):
        done = rig.command(*arguments, "--json")
        if done.returncode != UnreachableError.exit_status or "broker" not in done.stderr:
            break
    assert done.returncode in (0, 1) and '"batch"' in done.stdout, done.stderr
    return json.loads(done.stdout)


def _complaints(rig: Rig[Pair], share: Sequence[Source], output: Path) -> list[str]:
    report = json.loads((output / "report.json").read_text())
    complaints = []
    for source, job, events in zip(share, report["jobs"], rig.events(report["batch"]), strict=True):
        ends = [event.what for event in events if event.what in ("succeeded", "failed")]
        commits = [event.stage for event in events if event.what in ("ran", "cached")]
        if len(ends) > 1 or len(commits) > len(set(commits)):
            complaints.append(f"{job['model']} ended as {ends}, after the stages {commits}")
        elif complaint := _check_result(source, job, output):
            complaints.append(f"{job['model']}: {complaint}")
    return complaints


def _check_result(source: Source, job: dict[str, Any], output: Path) -> str | None:
    error = job["error"]
    if error and error["stage"] == "source" and len(source.versions) > 1:
        print(f"Refused while it was being rewritten: {error['message']}")
        return None
    if source.is_poison:
        return None if error and "Quarantined" in error["message"] else f"it is {job['state']}"
    if not job["verified"]:
        return f"it is {job['state']}: {error}"
    feed = {"x": np.random.default_rng(0).standard_normal((5, SIZES[0]), np.float32)}
    with graphkiln.load(output / job["file"], sha256=job["sha256"], threads=1) as model:
        answer = model.run(feed)["y"]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    for version in source.versions:
        (wanted,) = onnxruntime.InferenceSession(version, settings).run(None, feed)
        if np.allclose(answer, wanted, rtol=0, atol=1e-6):
            return None
    return f"its model is none of its source's {len(source.versions)} versions"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"--jobs": 1000, "--faults": 100, "--seed": 1}.items():
        parser.add_argument(name, type=int, default=default)
    arguments, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        warm_store(Path(name, "store"))
        done, wrong = fault_run(Path(name), arguments.jobs, arguments.faults, arguments.seed)
    print(f"{done.total()} faults in {time.monotonic() - started:.0f} s: {dict(done)}")
    print("\n".join(wrong) or "Each job ended once, and each model is one version of its source.")
    sys.exit(bool(wrong) or done.total() < arguments.faults)


if __name__ == "__main__":
    main()
