from functools import partial

import pytest

from benchmarks.farm_rig import open_rig, warm_store
from tests.commands import command


@pytest.fixture(scope="session")
def warm(tmp_path_factory):
    return warm_store(tmp_path_factory.mktemp("warm"))


@pytest.fixture
def rig(tmp_path, warm):
    """A Redis and a store, with no worker yet."""
    warm_store(tmp_path / "store", like=warm)
    # While a sync waits for a busy disk, Redis holds writes back, and killing it would lose them.
    with open_rig(tmp_path, "--appendfsync", "no") as rig, rig.environment():
        yield rig


@pytest.fixture(scope="module")
def farm(tmp_path_factory, warm):
    """A Redis, a store and a worker, which a module's tests share."""
    folder = tmp_path_factory.mktemp("farm")
    warm_store(folder / "store", like=warm)
    with open_rig(folder, "--appendfsync", "no") as rig, rig.environment():
        rig.start_worker()
        yield rig


@pytest.fixture
def cli():
    """Run a command, whatever its exit status."""
    return partial(command, status=None)
