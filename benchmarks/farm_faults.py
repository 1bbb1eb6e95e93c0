"""Run a batch while workers, stages and Redis are killed, and compare it with an untroubled run.

python -m benchmarks.farm_faults [--jobs 400] [--faults 40] [--seed 1]
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import redis

from benchmarks.farm_rig import (
    Process,
    Rig,
    crashing_options,
    descendants,
    open_rig,
    signal_family,
    until,
    warm_store,
)
from graphkiln.pipeline import stages
from graphkiln.store import open_store
from graphkiln.tasks.jobs import STAGE_NAMES, Job
from graphkiln.tasks.manifest import expand_manifest
from graphkiln.tasks.steps import request_of
from graphkiln.tasks.submission import prepare_jobs

WORKERS = 3
FREEZE_SECONDS = 14  # Longer than a lease, so that the frozen worker wakes up fenced out.
JOBS_PER_POISON = 80


class Havoc:
    """Keeps three workers running, as a container runtime would, and does them harm."""

    def __init__(self, rig: Rig, seed: int) -> None:
        self.rig, self.chance = rig, random.Random(seed)
        self.workers = [rig.start_worker(wait=False) for _ in range(WORKERS)]
        self.frozen: dict[Process, float] = {}
        self.done: Counter[str] = Counter()
        self.kinds: list[Callable[[Process], object]] = []
        for worker in self.workers:
            rig.await_worker(worker)

    def strike(self) -> None:
        """Do the next fault of a shuffled round, so that every kind has its turn."""
        if not self.kinds:
            self.kinds = [self.kill_worker, self.kill_engine, self.kill_pool, self.kill_stage]
            self.kinds += [self.freeze, self.terminate, self.restart_redis]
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

    def kill_engine(self, worker: Process) -> None:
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
        self.rig.redis.kill()
        time.sleep(self.chance.uniform(0, 2))
        self.rig.redis.start()

    def _is_busy(self, worker: Process) -> bool:
        with suppress(redis.RedisError):
            entry = self.rig.entry(worker)
            return bool(entry and entry.jobs and not entry.draining)
        return False


def fault_run(folder: Path, jobs: int, faults: int, seed: int) -> tuple[Counter[str], list[str]]:
    """Return the faults that were done, and whatever the farm got wrong. It needs a warm store."""
    with open_rig(folder) as rig:
        poison = {"options": crashing_options(folder)}
        bad = range(JOBS_PER_POISON // 8, jobs, JOBS_PER_POISON)
        manifest = rig.manifest([{"path": n, **(poison if n in bad else {})} for n in range(jobs)])
        expected = _untroubled(manifest, folder, bad)
        havoc = Havoc(rig, seed)
        batch = rig.run("submit", manifest)["batch"]

        def step() -> bool:
            havoc.tend()
            summary = rig.ledger.summary(batch)
            # The faults are spread over the jobs, not over time, to suit a machine of any speed.
            if havoc.done.total() < min(faults, faults * (summary.ended + 1) / (0.8 * jobs)):
                havoc.strike()
            return summary.finished is not None

        until(step, seconds=300 + 5 * jobs)
        wrong = [
            f"{job.spec.label}: {complaint}"
            for job in rig.ledger.jobs(batch)
            if (complaint := _complaint(rig, batch, job, expected[job.index]))
        ]
        retries = {k: int(n) for k, n in rig.ledger.metrics().items() if k.startswith("retries")}
        print(f"{rig.ledger.summary(batch).counts}\n{retries}")
        return havoc.done, wrong


def _untroubled(manifest: Path, folder: Path, bad: range) -> list[str | None]:
    """Build each job in this process, in a store of its own."""
    store = open_store(str(warm_store(folder / "reference", like=folder / "store")))
    return [
        None if job.index in bad else stages.run_request(request_of(job.spec), store).artefact
        for job in prepare_jobs(expand_manifest(manifest), store)
    ]


def _complaint(rig: Rig, batch: str, job: Job, artefact: str | None) -> str | None:
    events = rig.ledger.events(batch, job.index)
    ends = [event.what for event in events if event.what in ("succeeded", "failed", "cancelled")]
    commits = [event.stage for event in events if event.what in ("ran", "cached")]
    if ends != ["succeeded" if artefact else "failed"]:
        return f"it ended as {ends}: {job.error}"
    if artefact is None:
        return None if job.error and "Quarantined" in job.error.message else str(job.error)
    if commits != list(STAGE_NAMES):
        return f"its stages were committed as {commits}"
    if job.artefact != artefact or not job.verified:
        return "its artefact differs, or was not verified"
    return None if open_store(rig.settings["GRAPHKILN_STORE"]).check(artefact) else "it is damaged"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"--jobs": 400, "--faults": 40, "--seed": 1}.items():
        parser.add_argument(name, type=int, default=default)
    arguments, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        warm_store(Path(name, "store"))
        done, wrong = fault_run(Path(name), arguments.jobs, arguments.faults, arguments.seed)
    print(f"{done.total()} faults in {time.monotonic() - started:.0f} s: {dict(done)}")
    print("\n".join(wrong) or "Each job ended once, with the right bytes. Only the poison failed.")
    sys.exit(bool(wrong) or done.total() < arguments.faults)


if __name__ == "__main__":
    main()
