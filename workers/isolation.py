"""Running stages and trials in a forked child, so that a crash, a hang or a leak costs one job.

A child serves one stage after another for as long as it stays sound and small. A new one for each
stage would pay for the fork, its page faults and ONNX Runtime's start several times a job.
"""

import faulthandler
import gc
import logging
import os
import re
import select
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

from graphkiln.pipeline import stages
from graphkiln.pipeline.fingerprint import compiler_fingerprint
from graphkiln.pipeline.trials.cores import RETRY_SECONDS, CoreClaim
from graphkiln.pipeline.trials.results import failed_trial
from graphkiln.store import Store
from graphkiln.tasks.execution import Outcome, StageResult, run_work
from graphkiln.tasks.records.jobs import Event, Failure, Work
from graphkiln.tasks.units import show_bytes, show_seconds
from graphkiln.workers import processes

POLL_SECONDS = 0.2

_MOST_GROWTH = 256 << 20
_MOST_STAGES = 2000
_LOG_BYTES = 4000
_OWN_FAULTS = ("time", "memory", "crash", "bug")  # The kinds of failure that a trial brings about.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory: int


class Report(NamedTuple):
    outcome: Outcome
    event: Event


def preload_compiler() -> None:
    """Import the stages once, so that every child starts with them."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    compiler_fingerprint()
    for stage in stages.STAGES.values():
        stage.load()
    gc.freeze()  # Or the collector would touch, and so copy, every page in every child.


class Sandbox:
    def __init__(self, store: Store, worker: str, limits: Limits) -> None:
        self._store, self._worker, self._defaults = store, worker, limits
        self._child: _Child | None = None
        self._cores: CoreClaim | None = None

    def start(self, work: Work) -> None:
        self._is_advisory = bool(work.trial) and stages.STAGES[work.stage].advisory
        if self._child and self._child.poller.poll(0):  # It died while idle: no job is to blame.
            self.close()
        self._child = self._child or _Child(self._store)
        self._work, self._has_begun, spec = work, False, work.spec
        self._limits = Limits(
            spec.time_limit or self._defaults.seconds, spec.memory_limit or self._defaults.memory
        )
        self._peak, self._polled = 0, time.monotonic()
        self._cores = CoreClaim(self._child.pid, alone=bool(work.trial and work.trial[1].timed))
        self._keep_to_cores()

    @property
    def pipe(self) -> Connection:
        """Becomes readable when the stage ends."""
        assert self._child
        return self._child.pipe

    @property
    def poll_seconds(self) -> float:
        return POLL_SECONDS if self._has_begun else RETRY_SECONDS

    @property
    def is_due_for_poll(self) -> bool:
        return time.monotonic() - self._polled >= self.poll_seconds

    def poll(self, timeout: float = POLL_SECONDS) -> Report | None:
        """Wait a little for the stage that was started, and hold it to its limits."""
        child = self._child
        assert child
        left = self._started + self._limits.seconds - time.monotonic()
        ended = bool(child.poller.poll(1000 * max(0, min(timeout, self.poll_seconds, left))))
        if not ended:
            self._keep_to_cores()
        memory = processes.private_memory(child.pid, with_descendants=self._has_begun and not ended)
        self._peak, self._polled = max(self._peak, memory), time.monotonic()
        outcome = self._breach(ended) or (self._receive(child) if ended else None)
        if outcome is None:
            return None
        report = Report(outcome, self._event(outcome, child.take_log()))
        child.stages += 1
        self._release_cores()
        sound = not isinstance(outcome, Failure) or outcome.kind == "error"
        worn = memory > child.first_memory + _MOST_GROWTH or child.stages >= _MOST_STAGES
        if not sound or worn or self._work.spec.options.get("custom_op_libraries"):
            self.close()  # A user's library cannot be unloaded.
        if self._is_advisory and isinstance(outcome, Failure) and outcome.kind in _OWN_FAULTS:
            self._tell_stage(outcome, report.event.log)
            return None
        return report

    def close(self) -> None:
        if self._child:
            self._child.end()
            self._child = None
        self._release_cores()

    def _tell_stage(self, failure: Failure, log: str) -> None:
        """Go on to store a trial's failure as its result."""
        work = self._work
        assert work.trial
        _log.info("%s: %s: %s %s", work.spec.label, work.stage, failure.message, log)
        unlimited = replace(work.spec, time_limit=None, memory_limit=None)
        stand_in = work.trial[0], failed_trial(failure.message)
        self.start(replace(work, spec=unlimited, trial=stand_in))
        self._is_advisory = False

    def _keep_to_cores(self) -> None:
        """Begin the work once it has its cores. Its time counts from then."""
        assert self._cores
        may_work = self._cores.update()
        if not self._has_begun:
            self._started, self._has_begun = time.monotonic(), may_work
            if may_work:
                if self._cores.is_crowded and (trial := self._work.trial):
                    crowded = trial[0], replace(trial[1], crowded=True)
                    self._work = replace(self._work, trial=crowded)
                with suppress(OSError):  # Then `poll` finds it dead.
                    self.pipe.send(self._work)

    def _release_cores(self) -> None:
        if self._cores:
            self._cores.release()
            self._cores = None

    def _failure(self, what: str, hint: str, kind: str) -> Failure:
        subject = "A trial" if self._work.trial else "The stage"
        return Failure(self._work.stage, f"{subject} {what}.", hint, kind)

    def _breach(self, ended: bool) -> Failure | None:
        if self._peak > self._limits.memory:
            what = f"went over its memory limit of {show_bytes(self._limits.memory)}"
            hint = "Raise `limits: {memory: ...}` in the manifest, or the worker's --memory."
            return self._failure(what, hint, "memory")
        if not ended and time.monotonic() - self._started >= self._limits.seconds:
            what = f"went over its time limit of {show_seconds(self._limits.seconds)}"
            hint = "Raise `limits: {time: ...}` in the manifest, or the worker's --time-limit."
            return self._failure(what, hint, "time")
        return None

    def _receive(self, child: "_Child") -> Outcome:
        with suppress(EOFError, OSError):
            outcome: Outcome = child.pipe.recv()
            return outcome
        status = child.kill()  # It has closed its pipe, and most likely died.
        cause = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        hint = (
            "`graphkiln logs` shows where. If no custom-op library is to blame, please report it."
        )
        if status == -signal.SIGKILL:
            hint = "The system kills a process when memory runs out. Try a lower --concurrency."
        return self._failure(f"crashed: {cause}", hint, "crash")

    def _event(self, outcome: Outcome, log: str) -> Event:
        what, note = "cached" if isinstance(outcome, StageResult) and outcome.cached else "ran", ""
        if isinstance(outcome, Failure):
            what = "erred" if outcome.kind in ("error", "bug") else "interrupted"
            note = outcome.message
        seconds = round(time.monotonic() - self._started, 3)
        stage = self._work.stage
        return Event(time.time(), what, stage, self._worker, seconds, self._peak, note, log)


class _Child:
    def __init__(self, store: Store) -> None:
        self.pipe, far_end = Pipe()
        self.poller = select.poll()
        self.poller.register(self.pipe, select.POLLIN)
        self.stages = 0
        self.first_memory = processes.private_memory(os.getpid())
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (closed in `end`)
        self._reaped = False
        self.pid = processes.fork(lambda: self._serve(far_end, store))
        far_end.close()

    def take_log(self) -> str:
        size = self._log.seek(0, os.SEEK_END)
        if size == 0:
            return ""
        self._log.seek(max(0, size - 16 * _LOG_BYTES))
        text = self._log.read(16 * _LOG_BYTES).decode(errors="replace")
        self._log.truncate(0)
        # A crash's trace runs from the fault outwards, and on through the worker's own frames.
        return re.sub(r"(?s)(Fatal Python error.*? in _run_work\n).*", r"\1", text)[-_LOG_BYTES:]

    def kill(self) -> int:
        os.kill(self.pid, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # A compiler that it started.
        self._reaped = True
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def end(self) -> None:
        if not self._reaped:
            self.kill()
        self.pipe.close()
        self._log.close()

    def _serve(self, pipe: Connection, store: Store) -> None:
        self.pipe.close()
        for descriptor in (1, 2):
            os.dup2(self._log.fileno(), descriptor)
        faulthandler.enable(2, all_threads=False)
        with suppress(OSError):  # If memory runs out, the system is to kill us, not the worker.
            Path("/proc/self/oom_score_adj").write_text("900")
        with suppress(EOFError):
            while True:
                outcome = run_work(pipe.recv(), store)
                sys.stdout.flush()
                sys.stderr.flush()
                pipe.send(outcome)
