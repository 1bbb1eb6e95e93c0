"""`graphkiln fetch --channel`, which a serving host runs with read access to the store alone."""

import os
from contextlib import suppress
from pathlib import Path
from socket import gethostname

from graphkiln.runtime.errors import GraphKilnError, RequestError
from graphkiln.store import DamagedError, Store
from graphkiln.tasks.reports.delivery import Selection, changing, mirror
from graphkiln.tasks.reports.documents import Document
from graphkiln.tasks.schedules import channels
from graphkiln.tasks.schedules.copies import copied_names, read_copy
from graphkiln.tasks.schedules.records import Release, Schedule


def sync_channel(name: str, folder: Path, store: Store, selection: Selection) -> Document:
    """Make a folder hold a channel's newest release, and return the report."""
    release = _find_release(name, store)
    while True:
        try:
            status, jobs = selection.apply(*channels.read_release(release, store))
            with changing(folder, f"--channel {name}") as switch:
                # While we waited for the folder, another sync may have written a later release.
                if (latest := _find_release(name, store)) == release:
                    mirror(status, jobs, switch, store)
                    return status
        except DamagedError:  # Unless the channel has moved on, and gc has followed.
            if (latest := _find_release(name, store)) == release:
                raise
        release = latest


def _find_release(name: str, store: Store) -> Release:
    copy = read_copy(store, name)
    schedule = copy.snapshot.schedule if copy else None
    # A farm at hand may be ahead of the store: by an upgrade, or by a run that has just ended.
    if os.environ.get("GRAPHKILN_BROKER"):
        may_lag = not copy or bool(schedule and schedule.run)
    else:
        may_lag = not copy and os.access(store.folder.root / "farms" / gethostname(), os.W_OK)
    if may_lag:
        schedule = _ask_farm(name) or schedule
    if schedule is None and not copy and name in copied_names(store):
        raise DamagedError(
            f"The record of the channel {name!r} in the store at {store.shown} is damaged.",
            hint="On the farm, a scheduler or `graphkiln schedule list` writes it anew.",
        )
    if schedule is None:
        raise RequestError(
            f"There is no channel {name!r} in the store at {store.shown}.",
            hint="Check GRAPHKILN_STORE. On the farm, `graphkiln schedule list` lists the "
            "channels, and copies to the store any that only Redis has.",
        )
    return channels.newest_release(schedule)


def _ask_farm(name: str) -> Schedule | None:
    from graphkiln.farm.client import open_farm  # A serving host never needs to load these.
    from graphkiln.farm.runs import Runs

    with suppress(GraphKilnError), open_farm() as farm:
        runs = Runs(farm, remembers=True)
        with suppress(GraphKilnError):  # The store may be closed to this user's writes.
            runs.settled(name)
        return runs.schedules.get(name)
    return None
