"""Writing a batch's models and its report into a folder."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from graphkiln.runtime.atomic import PUBLIC, Drafts
from graphkiln.runtime.checksum import file_sha256
from graphkiln.runtime.errors import GraphKilnError, RequestError
from graphkiln.runtime.paths import refuse_url_as_output
from graphkiln.store import DamagedError, Store
from graphkiln.store.read_only import read_only
from graphkiln.tasks.execution import request_of
from graphkiln.tasks.records.jobs import Job, count_states
from graphkiln.tasks.reports.documents import Document, to_json
from graphkiln.tasks.reports.failures import group_failures
from graphkiln.tasks.reports.file_names import REPORT, file_of
from graphkiln.tasks.reports.folder_switch import Switch, switching

_Digests = dict[str, str | None]
"""The SHA-256 of files, by their paths in the folder. Older reports give it only for models."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """Which jobs to deliver. With no targets, or no models, any will do."""

    targets: Sequence[str] = ()
    models: Sequence[str] = ()  # Patterns.

    def apply(self, status: Document, jobs: Sequence[Job]) -> tuple[Document, Sequence[Job]]:
        """Return the chosen jobs, and the status document of a batch that had only those."""
        if not self.targets and not self.models:
            return status, jobs
        chosen = [pair for pair in zip(jobs, status["jobs"], strict=True) if self._takes(pair[0])]
        if not chosen:
            models = sorted({job.spec.model for job in jobs})
            targets = sorted({name for job in jobs for name in _target_names(job)})
            raise RequestError(
                f"No job of batch {status['batch']} matches --target and --model. "
                "Nothing was written.",
                hint=f"Its targets are {', '.join(targets)}, and its models "
                f"{', '.join(models[:20])}{', ...' if models[20:] else ''}.",
            )
        kept, entries = map(list, zip(*chosen, strict=True))
        for flag in self._idle_flags(kept):
            _log.warning("%s has no effect: it matches none of the jobs to write.", flag)
        counts = {"total": len(kept), **count_states(kept)}
        return status | {"counts": counts, "failures": group_failures(kept), "jobs": entries}, kept

    def _idle_flags(self, kept: Sequence[Job]) -> Iterator[str]:
        for target in self.targets:
            if not any(map(Selection(targets=[target])._takes, kept)):
                yield f"--target {target}"
        for model in self.models:
            if not any(map(Selection(models=[model])._takes, kept)):
                yield f"--model {model}"

    def _takes(self, job: Job) -> bool:
        name = job.spec.model
        return (not self.targets or not _target_names(job).isdisjoint(self.targets)) and (
            not self.models or any(name == one or fnmatchcase(name, one) for one in self.models)
        )


def make_folder(folder: Path) -> None:
    refuse_url_as_output(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RequestError(
            f"The folder {folder} cannot be made: {error.strerror}.", "Name another folder."
        ) from None


def deliver(status: Document, jobs: Sequence[Job], folder: Path, store: Store) -> None:
    """Write the models that were built and the report, all at once or not at all.

    The jobs' entries in `status` are made to describe the files as written.
    """
    with changing(folder, status["batch"]) as switch:
        _write(status, jobs, switch, store, prunes=False)


def mirror(status: Document, jobs: Sequence[Job], switch: Switch, store: Store) -> None:
    """Deliver a release, and remove the files that only its channel's last delivery here had.

    The store is left untouched.
    """
    _write(status, jobs, switch, read_only(store, switch.scratch), prunes=True)


@contextmanager
def changing(folder: Path, what: str) -> Iterator[Switch]:
    """Be a folder's only writer. `what` tells `fetch` what to write, for an error's hint."""
    make_folder(folder)
    try:
        with switching(folder) as switch:
            yield switch
    except (OSError, UnicodeEncodeError) as error:
        cause = getattr(error, "strerror", "the locale cannot spell a name; set PYTHONUTF8=1")
        raise GraphKilnError(
            f"The models cannot be written to {folder}: {cause}.",
            hint=f"Mend that, then: graphkiln fetch {what} -o DIR",
        ) from None


def _write(
    status: Document, jobs: Sequence[Job], switch: Switch, store: Store, prunes: bool
) -> None:
    schedule, earlier = _read_report(switch.folder)
    _stage_models(status, jobs, earlier, switch, store)
    with Drafts() as drafts:
        report = [to_json(status).encode()]
        drafts.write(switch.prepare(REPORT), report, replaces=switch.folder / REPORT)
    old, new = _files_of(*earlier.values()), _files_of(*status["jobs"])
    changed = [name for name in (*new, REPORT) if _differs(name, switch)]
    if prunes and schedule == status["schedule"]:
        dropped = old.keys() - new.keys()
        changed += [name for name in dropped if _is_intact(switch.folder / name, old[name])]
    if changed:
        switch.commit({*changed, REPORT}, _companions(earlier, {*changed}))


def _stage_models(
    status: Document,
    jobs: Sequence[Job],
    earlier: dict[str, Document],
    switch: Switch,
    store: Store,
) -> None:
    lost = []
    for job, entry in zip(jobs, status["jobs"], strict=True):
        try:
            if job.artefact:
                before = earlier.get(entry["file"], {})
                entry |= _stage_model(job, job.artefact, before, switch, store)
        except DamagedError:
            lost.append(job.spec.label)
        shutil.rmtree(switch.scratch, ignore_errors=True)
    if lost:
        again = f"`graphkiln schedule run {status['schedule']}`" if status["schedule"] else "Submit"
        raise DamagedError(
            f"The store at {store.shown} has lost or damaged {len(lost)} of the models, such as "
            f"{lost[0]}. Nothing was written.",
            hint=f"{again} again, after `graphkiln cache verify`: only those are rebuilt.",
        )


def _stage_model(
    job: Job, artefact: str, before: Document, switch: Switch, store: Store
) -> Document:
    """Write a job's files, unless the folder has them. Return what the report says of them."""
    from graphkiln.pipeline import delivery  # `status` needs this module, but not the compiler.

    name, request = file_of(job.spec), request_of(job.spec, job.cpu)
    facts: Document = {"file": name, "sha256": artefact}
    if has_others := delivery.writes_other_files(request):
        origin = json.dumps([artefact, job.spec.source, job.spec.options], sort_keys=True)
        facts["origin"] = hashlib.sha256(origin.encode()).hexdigest()
        if before.get("origin") == facts["origin"]:
            facts |= {
                key: before[key] for key in ("sha256", "bytes", "other_files", "other_sha256")
            }
    if has_others == ("other_files" in facts) and all(
        _is_intact(switch.folder / file, digest, job.spec.mode)
        for file, digest in _files_of(facts).items()
    ):
        return facts
    path, *others = delivery.deliver(
        artefact, request, store, switch.prepare(name), replaces=switch.folder / name
    )
    if has_others:  # Its weights may have been moved out.
        facts |= {"sha256": file_sha256(path), "bytes": path.stat().st_size}
        facts["other_files"] = [other.relative_to(switch.new).as_posix() for other in others]
        facts["other_sha256"] = [*map(file_sha256, others)]
    return facts


def _read_report(folder: Path) -> tuple[str | None, dict[str, Document]]:
    """Return the schedule of the last delivery here, and its built jobs by their files."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        report = json.loads((folder / REPORT).read_bytes())
        entries = {entry["file"]: entry for entry in report["jobs"] if entry["file"]}
        paths = map(Path, _files_of(*entries.values()))
        if not any(path.is_absolute() or ".." in path.parts for path in paths):
            return report["schedule"], entries
    return None, {}


def _files_of(*entries: Document) -> _Digests:
    files: _Digests = {}
    for entry in filter(lambda entry: entry["file"], entries):
        others = entry.get("other_files", ())
        files[entry["file"]] = entry["sha256"]
        files |= zip(others, entry.get("other_sha256") or [None] * len(others), strict=True)
    return files


def _companions(entries: dict[str, Document], changed: set[str]) -> Iterator[str]:
    for name in entries.keys() & changed:
        yield from entries[name].get("other_files", ())


def _differs(name: str, switch: Switch) -> bool:
    new, old = switch.new / name, switch.folder / name
    return new.exists() and not (
        old.is_file()
        and old.stat().st_size == new.stat().st_size
        and _is_intact(old, file_sha256(new), new.stat().st_mode)
    )


def _is_intact(path: Path, digest: str | None, mode: int = PUBLIC) -> bool:
    """Say whether a file has these bytes, and lets no more be done than `mode` does."""
    with suppress(OSError):
        if path.is_file() and not path.stat().st_mode & 0o066 & ~mode:
            return digest in (None, file_sha256(path))
    return False


def _target_names(job: Job) -> set[str]:
    """A job for `host` is known by the target that this stood for, too."""
    return {job.spec.target, job.spec.options.get("target", job.spec.target)}
