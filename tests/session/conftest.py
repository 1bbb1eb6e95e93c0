import pytest

from graphkiln.session import child, compiler, notices
from graphkiln.store import open_store


@pytest.fixture(autouse=True)
def jobs(monkeypatch):
    """The compiler's jobs. They run in this process, which saves each a second of imports."""
    started = []

    def run_job(job):
        started.append(job)
        return compiler.examine(job, open_store(str(job.store)))

    monkeypatch.setattr(child, "run_job", run_job)
    notices.say_once.cache_clear()
    return started
