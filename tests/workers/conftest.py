import json
from dataclasses import dataclass

import pytest

from benchmarks.farm_rig import open_rig, warm_store
from graphkiln.cli import main


@pytest.fixture(scope="session")
def warm(tmp_path_factory):
    return warm_store(tmp_path_factory.mktemp("warm"))


@pytest.fixture
def rig(tmp_path, warm):
    """A Redis and a store, with no worker yet."""
    warm_store(tmp_path / "store", like=warm)
    with open_rig(tmp_path) as rig, rig.environment():
        yield rig


@dataclass
class Reply:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Reply(stop.value.code, *capsys.readouterr())

    return run
