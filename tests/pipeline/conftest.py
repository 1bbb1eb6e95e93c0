import pytest

from graphkiln.pipeline import stages
from graphkiln.pipeline.trials.local import LocalRunner


@pytest.fixture
def trials_in_process(monkeypatch):
    """Run trials without starting processes, and list the functions of those that ran."""
    ran = []

    def run(runner, suspended):
        for key, trial in suspended.missing.items():
            ran.append(trial.function.partition(":")[2])
            stages.run_trial(trial, key, runner._store)

    monkeypatch.setattr(LocalRunner, "run", run)
    return ran
