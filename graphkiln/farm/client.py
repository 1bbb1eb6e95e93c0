"""Opening a farm, and the usual kind: one with a broker and workers of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.farm.base import Farm, connect
from graphkiln.farm.own_farms import open_own_farm
from graphkiln.store import Store, open_store
from graphkiln.tasks.records import roster
from graphkiln.tasks.records.broker import Broker, is_busy, retrying
from graphkiln.tasks.records.jobs import Summary
from graphkiln.tasks.records.queues import Worker
from graphkiln.tasks.records.writer import Records

_BUSY_SECONDS = 30  # For which any command waits for a Redis that is loading or running a script.


class SharedFarm(Farm):
    records: Records
    is_shared = True

    def __init__(self, store: Store, broker: Broker) -> None:
        super().__init__(store)
        self.records = connect(broker)

    def workers(self) -> list[Worker]:
        return roster.list_workers(self.records)

    def _why_waiting(self, summary: Summary) -> list[str]:
        return roster.why_held_up(self.records, summary)


@contextmanager
def open_farm() -> Iterator[Farm]:
    """Open the farm that the environment names, or else this machine's own."""
    store, broker = open_store(), Broker.from_environment()
    if broker is None:
        with open_own_farm(store) as farm:
            yield farm
        return
    with broker.reporting():
        farm = SharedFarm(store, broker)
        retrying(_BUSY_SECONDS, is_busy)(farm.records.check_format)
        yield farm
