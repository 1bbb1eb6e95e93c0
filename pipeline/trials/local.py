"""Running trials on this machine, in a process for each core.

The processes are new interpreters. A fork is not safe where there are threads, and those of
`multiprocessing` would run the user's script again.
"""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait

from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.trials.cores import RETRY_SECONDS, CoreClaim
from graphkiln.pipeline.trials.results import Progress, Suspended, Trial
from graphkiln.runtime.cpu import usable_cores
from graphkiln.runtime.errors import BuildError
from graphkiln.store import Key, Store

Perform = Callable[[Trial, Key, Store], object]

_LONGEST_TRIAL_SECONDS = 3600
_POLL_SECONDS = 0.1


class LocalRunner:
    """Its processes start when they are first needed, and serve until it is closed."""

    def __init__(self, perform: Perform, store: Store, progress: Progress) -> None:
        self._perform, self._store, self._progress = perform, store, progress
        self._processes: list[_Process] = []

    def run(self, suspended: Suspended) -> None:
        """Run the trials that a stage waits for. If this raises, it can only be closed."""
        waiting = deque(suspended.missing.items())
        for target in {trial.target for _, trial in waiting if trial.target}:
            _require(target)
        done, total = suspended.done, suspended.done + len(waiting)
        self._progress(done, total)
        if len(waiting) == 1 and not waiting[0][1].timed:  # A process would only cost its start.
            key, trial = waiting[0]
            self._perform(trial, key, self._store)
            self._progress(total, total)
            return
        while len(self._processes) < min(len(waiting), usable_cores()):
            self._processes.append(_Process())
        while done < total:
            for process in self._processes:
                if waiting and process.is_idle:
                    key, trial = waiting.popleft()
                    process.assign(self._perform, trial, key, self._store)
            busy = [process for process in self._processes if not process.is_idle]
            started = [process.keep_going() for process in busy]
            ended = wait([p.pipe for p in busy], _POLL_SECONDS if all(started) else RETRY_SECONDS)
            for process in busy:
                if process.pipe in ended:
                    process.collect()
                    self._progress(done := done + 1, total)

    def close(self) -> None:
        while self._processes:
            self._processes.pop().end()


class _Process:
    def __init__(self) -> None:
        self.pipe, far_end = Pipe()
        settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        with far_end:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.serve", str(far_end.fileno())],
                env=os.environ | settings,
                stdin=subprocess.PIPE,  # It ends when this closes, however we end.
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # Ctrl-C is for us to handle.
            )
        self._cores: CoreClaim | None = None
        self._unsent: tuple[Perform, Trial, Key, Store] | None = None
        self._deadline = 0.0

    @property
    def is_idle(self) -> bool:
        return self._cores is None

    def assign(self, perform: Perform, trial: Trial, key: Key, store: Store) -> None:
        self._cores = CoreClaim(self._child.pid, trial.timed)
        self._unsent = perform, trial, key, store

    def keep_going(self) -> bool:
        """Start the trial once it has its cores, and say whether it has started."""
        assert self._cores
        if self._cores.update() and self._unsent:
            perform, trial, *where = self._unsent
            with suppress(OSError):  # Then `collect` finds it dead.
                self.pipe.send((perform, replace(trial, crowded=self._cores.is_crowded), *where))
            self._unsent, self._deadline = None, time.monotonic() + _LONGEST_TRIAL_SECONDS
        if not self._unsent and time.monotonic() > self._deadline:
            raise BuildError("A trial ran for over an hour.", "Use smaller shapes, or less data.")
        return not self._unsent

    def collect(self) -> None:
        self._release_cores()
        if error := _receive(self.pipe, self._child):
            raise error

    def end(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)  # With a compiler that it started.
        self._child.communicate()
        self.pipe.close()
        self._release_cores()

    def _release_cores(self) -> None:
        if self._cores:
            self._cores.release()
            self._cores = None


def _receive(pipe: Connection, child: "subprocess.Popen[bytes]") -> Exception | None:
    with suppress(EOFError, OSError):
        error: Exception | None = pipe.recv()
        return error
    status = child.wait()
    cause = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
    hint = "If memory did not run out, and no custom-op library is to blame, please report it."
    return BuildError(f"A trial crashed: {cause}.", hint)


def _require(target: str) -> None:
    if not find_target(target).runs_here:
        raise BuildError(
            f"This build must run the model, and this machine's CPU does not run {target}.",
            hint="Compile on such a machine, or on a farm that has one. Or leave out what times "
            "the model, such as --tune or --precision auto.",
        )
