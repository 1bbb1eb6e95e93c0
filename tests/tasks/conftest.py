import pytest

from benchmarks.farm_rig import Redis


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    server = Redis(tmp_path_factory.mktemp("redis"), "--appendfsync", "no")
    yield server
    server.kill()


@pytest.fixture
def ledger(server):
    server.ledger.redis.flushall()
    return server.ledger
