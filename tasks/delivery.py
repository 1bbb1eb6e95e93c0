"""Writing a batch's models and its report into a folder."""

import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graphkiln.runtime.errors import GraphKilnError, RequestError
from graphkiln.store import DamagedError, Store
from graphkiln.tasks.file_names import REPORT, file_of
from graphkiln.tasks.jobs import Job
from graphkiln.tasks.report import to_json


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RequestError(
            f"The folder {folder} cannot be made: {error.strerror}.", "Name another folder."
        ) from None


def deliver(status: Mapping[str, Any], jobs: Sequence[Job], folder: Path, store: Store) -> None:
    """Write the models that were built, and the report.

    All are copied and checked before the first takes its place, so a damaged store or a full disk
    leaves the folder as it was.
    """
    make_folder(folder)
    try:
        with tempfile.TemporaryDirectory(prefix=".graphkiln-", dir=folder) as name:
            drafts = Path(name)
            files = _copy_out(jobs, status["jobs"], drafts, store)
            (drafts / REPORT).write_text(to_json(status))
            for file in (*files, drafts / REPORT):
                place = folder / file.relative_to(drafts)
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
    except (OSError, UnicodeEncodeError) as error:
        cause = getattr(error, "strerror", "the locale cannot spell a name; set PYTHONUTF8=1")
        raise GraphKilnError(
            f"The models cannot be written to {folder}: {cause}.",
            hint=f"Mend that, then: graphkiln fetch {status['batch']} -o DIR",
        ) from None


def _copy_out(
    jobs: Sequence[Job], entries: Sequence[dict[str, Any]], folder: Path, store: Store
) -> list[Path]:
    """Write the models, and make their entries in the report describe the files as written."""
    from graphkiln.pipeline import delivery  # `status` needs this module, but not the compiler.
    from graphkiln.tasks.steps import request_of

    files: dict[Path, None] = {}  # Variants may share a file of weights.
    lost = []
    for job, entry in zip(jobs, entries, strict=True):
        if job.artefact is None:
            continue
        path = folder / file_of(job.spec)
        path.parent.mkdir(exist_ok=True)
        try:
            _, *others = delivery.deliver(job.artefact, request_of(job.spec), store, path)
        except DamagedError:
            lost.append(job.spec.label)
            continue
        files |= dict.fromkeys([*others, path])
        if others:  # Its weights may have been moved out.
            with path.open("rb") as file:
                entry["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
            entry["bytes"] = path.stat().st_size
            entry["other_files"] = [other.relative_to(folder).as_posix() for other in others]
    if lost:
        raise DamagedError(
            f"The store at {store.shown} has lost or damaged {len(lost)} of the models, such as "
            f"{lost[0]}. Nothing was written.",
            hint="Submit the manifest again: only those are rebuilt.",
        )
    return list(files)
