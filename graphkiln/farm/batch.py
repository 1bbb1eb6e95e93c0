"""`graphkiln.submit`, and the handle that it returns."""

import os
import warnings
from pathlib import Path
from typing import Any

from graphkiln.farm.client import open_farm
from graphkiln.runtime.errors import RequestError
from graphkiln.tasks.manifest.expansion import expand_manifest
from graphkiln.tasks.records.jobs import PRIORITIES, Priority, new_batch_id


class Batch:
    """A submitted batch. It holds no connection, so it can be kept for as long as its records."""

    def __init__(self, id: str) -> None:
        self.id = id

    def __repr__(self) -> str:
        return f"Batch({self.id!r})"

    def status(self) -> dict[str, Any]:
        """Return the status document."""
        with open_farm() as farm:
            return farm.status(self.id)

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Return the status document once every job has ended. A failed job does not raise.

        After `timeout` seconds it is returned as it stands, with "finished" still None.
        """
        with open_farm() as farm:
            farm.wait(self.id, timeout=timeout)
            return farm.status(self.id)

    def fetch(self, folder: str | os.PathLike[str]) -> dict[str, Any]:
        """Write the models built so far and report.json into a folder; return the report."""
        with open_farm() as farm:
            return farm.status(self.id, Path(folder).expanduser())

    def cancel(self) -> int:
        """Cancel the jobs that have not ended, and return how many they were."""
        with open_farm() as farm:
            return farm.cancel(self.id)


def submit(manifest: str | os.PathLike[str], *, priority: Priority | None = None) -> Batch:
    """Submit a manifest's jobs to the farm at GRAPHKILN_BROKER.

    Without one, the jobs run on this machine, and the call returns when they have ended.
    """
    if priority not in (None, *PRIORITIES):
        raise RequestError(f"There is no priority {priority!r}.", "Choose high, normal or low.")
    if not isinstance(manifest, str | os.PathLike):
        hint = "Save it as YAML or JSON, and give the file's path."
        raise RequestError(f"The manifest is a {type(manifest).__name__}.", hint)
    expansion = expand_manifest(manifest, priority)
    batch = new_batch_id()
    with open_farm() as farm, farm.owning(batch):
        for note in filter(None, [*expansion.notes, farm.note]):
            warnings.warn(note, stacklevel=2)
        farm.start(batch, expansion, farm.prepare(batch, expansion))
        if not farm.is_shared:
            farm.wait(batch)
    return Batch(batch)
