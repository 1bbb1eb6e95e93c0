import os
import subprocess
import tempfile
from contextlib import ExitStack

import pytest

from graphkiln.pipeline.trials import cores


@pytest.fixture
def claim(tmp_path, monkeypatch):
    """Claims share only the lock file, as those of two workers do."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(cores, "_cores", cores._cores()[:2].copy)
    if len(cores._cores()) < 2:
        pytest.skip("needs two cores")
    with ExitStack() as stack:

        def start(alone):
            process = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
            return cores.CoreClaim(process.pid, alone), lambda: os.sched_getaffinity(process.pid)

        yield start


def test_timed_work_starts_once_other_work_has_left_its_core(claim):
    (plain, plain_cpus), (timed, timed_cpus) = claim(alone=False), claim(alone=True)
    assert plain.update()
    everywhere = plain_cpus()
    assert not timed.update()
    assert plain.update() and timed.update()
    assert plain_cpus() == everywhere - timed_cpus() != everywhere

    second, second_cpus = claim(alone=True)
    assert not second.update() and plain.update() and not second.update()  # It keeps its last core.
    late, _ = claim(alone=False)
    assert not late.update()
    plain.release()
    assert second.update() and second_cpus().isdisjoint(timed_cpus())
    timed.release()
    assert late.update()
    second.release()
    late.release()
