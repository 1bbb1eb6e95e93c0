"""Reading a folder that a batch delivered, and may be delivering again."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import unquote

from .errors import GraphKilnError, ModelError
from .weights import LinkError

REPORT = "report.json"

_Result = TypeVar("_Result")

_ATTEMPTS = 20
_SECONDS_BETWEEN_RENAMES = 0.2  # Of a model's weights and the model, even on a busy machine.


def list_variants(folder: Path) -> list[Path]:
    """Return the files of a model's folder that the report beside the folder names.

    Others there are left from earlier batches. With no report of this model, all files count.
    """
    for place in dict.fromkeys([_as_typed(folder), folder.resolve()]):
        report = place.parent / REPORT
        if jobs := [job for job in _read_jobs(report) if job.get("model") == unquote(place.name)]:
            if files := sorted(PurePosixPath(job["file"]).name for job in jobs if job.get("file")):
                return [folder / name for name in files]
            states = ", ".join(sorted({str(job.get("state")) for job in jobs}))
            raise ModelError(
                f"{report} lists no file for the model in {folder}. Its jobs are: {states}.",
                hint="Any file there is from an earlier batch. Fetch a batch that built the "
                "model, or name the file to load it all the same.",
            )
    return sorted(path for path in folder.glob("[!.]*.kiln") if path.exists())


def reading_one_release(path: Path, read: Callable[[], _Result]) -> _Result:
    """Call `read`, and again if it fails while a model's file or folder is being replaced.

    Each file is replaced in one step, but a load opens several.
    """
    for _ in range(_ATTEMPTS):
        before = _stamp(path)
        try:
            return read()
        except (GraphKilnError, OSError) as error:
            if isinstance(error, LinkError) and _stamp(path) == before:
                time.sleep(_SECONDS_BETWEEN_RENAMES)
            if _stamp(path) == before:
                raise
    return read()


def _stamp(path: Path) -> list[tuple[int, int]]:
    stamps = []
    with suppress(OSError):  # The current folder may be gone.
        typed = _as_typed(path)
        for file in (typed, typed.parent / REPORT, typed.parent.parent / REPORT):
            for status_of in (os.lstat, os.stat):
                with suppress(OSError, ValueError):
                    status = status_of(file)
                    stamps.append((status.st_ino, status.st_ctime_ns))
    return stamps


def _as_typed(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (follows no symbolic link)


def _read_jobs(report: Path) -> list[dict[str, Any]]:
    try:
        document = json.loads(report.read_bytes())
    except (FileNotFoundError, IsADirectoryError):
        return []
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{report}, which says which files are current, cannot be read: {error}.",
            hint="Fetch the models again, or name the .kiln file to load.",
        ) from None
    match document:
        case {"batch": _, "jobs": [*jobs]}:
            return [job for job in jobs if isinstance(job, dict)]
    return []  # Another program's report.
