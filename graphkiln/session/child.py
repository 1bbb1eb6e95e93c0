"""Starting the compiling process, and hearing its answer."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from graphkiln.runtime.errors import BuildError
from graphkiln.session.record import Job, Record

_TIME_LIMIT = 1800
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


def run_job(job: Job) -> Record:
    """Raise BuildError if the process failed in a way that may pass."""
    if getattr(sys, "frozen", False) or not sys.executable:  # It would start the program again.
        raise BuildError("this program has no Python interpreter to compile with")
    try:
        question = pickle.dumps(job)
    except (TypeError, pickle.PicklingError) as error:
        raise BuildError(f"its inputs cannot be passed on for verification: {error}") from None
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
        answer = Path(folder, "record.json")
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "graphkiln.session.compiler", answer],
                input=question,
                capture_output=True,
                env=environment,
                timeout=_TIME_LIMIT,
            )
        except subprocess.TimeoutExpired:
            return Record(f"compiling it takes over {_TIME_LIMIT} seconds")
        if done.returncode == 0:
            return Record.decode(answer.read_bytes())
    if -done.returncode in _CRASHES:
        return Record(f"compiling it ends with {signal.Signals(-done.returncode).name}")
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    raise BuildError(lines[-1] if lines else f"the compiler ended with status {done.returncode}")
