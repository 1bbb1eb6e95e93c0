import tempfile

import pytest

from benchmarks.farm_rig import open_rig
from graphkiln.runtime.errors import RequestError, UnreachableError
from graphkiln.tasks.app import create_app, send_chains
from graphkiln.tasks.records.broker import Broker
from graphkiln.tasks.records.queues import Chain


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hush%2F%40@localhost:7000/2",
        "rediss://localhost:7000?db=2&password=hush%2F%40",
    ],
)
def test_celery_gets_the_password_and_nobody_is_shown_it(url):
    broker = Broker(url)
    connection = create_app(broker).connection_for_write()
    assert (connection.password, connection.virtual_host) == ("hush/@", "2")
    assert "hush" not in f"{broker.shown} {broker} {connection.as_uri()}"


@pytest.mark.parametrize(
    "url",
    [
        "hush@localhost",
        "amqp://:hush@localhost",
        "redis://:hush/more@localhost",
        "redis://:12#hush@localhost",
        "redis://:hush@localhost?colour=red",
    ],
)
def test_a_faulty_address_is_refused_without_quoting_it(url):
    with pytest.raises(RequestError) as caught:
        Broker(url)
    assert "hush" not in str(caught.value)


def test_a_chain_reaches_the_list_that_the_reaper_watches(tmp_path):
    with tempfile.TemporaryDirectory() as short:
        url = f"unix://:hush%2F@{short}/socket?db=2"
        options = "--unixsocket", f"{short}/socket", "--requirepass", "hush/"
        with open_rig(tmp_path, *options, url=url) as rig:
            chains = [
                Chain("b/0", 4, 0, priority, ["q.v1.build", "q.v1.verify"]) for priority in (0, 6)
            ]
            send_chains(create_app(Broker(url)), chains)
            assert [rig.ledger.redis.llen(name) for name in ("q.v1.build", "q.v1.build:6")] == [
                1,
                1,
            ]
            wrong = Broker(url.replace("%2F", ""))
            with pytest.raises(UnreachableError, match="refused the password"), wrong.reporting():
                wrong.connect().ping()
