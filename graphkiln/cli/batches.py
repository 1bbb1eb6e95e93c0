"""The commands that start, follow, stop and collect a batch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphkiln.cli.arguments import BatchId, Json, Manifest, Wait, open_farm
from graphkiln.cli.batch_output import MOST_ROWS, bar, print_status, tally, watching
from graphkiln.cli.output import err, out, print_note
from graphkiln.files import check_destination, publish
from graphkiln.runtime.errors import GraphKilnError, RequestError
from graphkiln.store import open_store
from graphkiln.tasks.records.jobs import Priority, new_batch_id
from graphkiln.tasks.reports.documents import to_json

if TYPE_CHECKING:
    from graphkiln.farm.base import Farm

Folder = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="Wait, and write the models and report.json here."),
]
Junit = Annotated[Path | None, typer.Option(help="Write a JUnit report to this file.")]


@dataclass(frozen=True)
class _Outputs:
    """Where a command's results go. It is checked before the work starts."""

    as_json: bool
    folder: Path | None = None
    junit: Path | None = None
    every_job: bool = False

    def __post_init__(self) -> None:
        from graphkiln.tasks.reports.delivery import make_folder

        if self.folder:
            make_folder(self.folder)
        if self.junit:
            check_destination(self.junit)

    def read(self, farm: "Farm", batch: str) -> dict[str, Any]:
        """Return as much of the status as will be shown, and deliver the models if asked to."""
        whole = self.as_json or self.folder or self.junit or self.every_job
        if whole or farm.records.summary(batch).total <= MOST_ROWS:
            return farm.status(batch, self.folder)
        return farm.overview(batch)

    def write(self, status: dict[str, Any]) -> None:
        """Show the status, and exit with 1 if the batch has failed."""
        if self.junit:
            from graphkiln.tasks.reports.junit import junit_report

            publish(self.junit, junit_report(status))
        if self.as_json:
            print(to_json(status), end="", flush=True)
        else:
            print_status(status, self.every_job)
            if self.folder:
                out.print(f"The models and report.json are in {self.folder}.", soft_wrap=True)
        if status["counts"]["failed"] or status["state"] == "cancelled":
            raise typer.Exit(1)


def submit(
    manifest: Manifest,
    wait: Wait = False,
    folder: Folder = None,
    priority: Annotated[Priority | None, typer.Option(help="Overrides the manifest's.")] = None,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Compile the models of a manifest, on the farm at GRAPHKILN_BROKER or on this machine."""
    from graphkiln.tasks.manifest.expansion import expand_manifest

    expansion = expand_manifest(manifest, priority)
    outputs, batch = _Outputs(as_json, folder, junit), new_batch_id()
    with open_farm() as farm:
        for note in filter(None, [*expansion.notes, farm.note]):
            print_note(note)
        if expansion.gates.model_fields_set:
            print_note("`gates` has no effect on `submit`: it holds the runs of a schedule.")
        with bar("files read") as show:
            jobs = farm.prepare(batch, expansion, show)
        with farm.owning(batch):
            farm.start(batch, expansion, jobs)
            if wait or folder or junit or not farm.is_shared:
                err.print(f"Submitted batch {batch}.")
                follow(farm, batch)
        outputs.write(outputs.read(farm, batch))


def status(
    batch: BatchId = "latest",
    watch: Annotated[bool, typer.Option("--watch", help="Follow it until it ends.")] = False,
    every_job: Annotated[bool, typer.Option("--all", help="List every job.")] = False,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Show a batch's jobs, and its failures by cause."""
    outputs = _Outputs(as_json, None, junit, every_job)
    with open_farm() as farm:
        batch = farm.find(batch)
        if watch:
            follow(farm, batch)
        outputs.write(outputs.read(farm, batch))


def wait(
    batch: BatchId = "latest",
    folder: Folder = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after seconds.")] = None,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Wait until every job of a batch has ended."""
    outputs = _Outputs(as_json, folder, junit)
    with open_farm() as farm:
        batch = farm.find(batch)
        follow(farm, batch, timeout)
        outputs.write(outputs.read(farm, batch))


def fetch(
    folder: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    batch: Annotated[str | None, typer.Argument(help="A batch's id, or `latest`.")] = None,
    channel: Annotated[str | None, typer.Option(help="A schedule's last good models.")] = None,
    targets: Annotated[
        list[str] | None, typer.Option("--target", help="Only this target. May be repeated.")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", help="Only models that match this pattern. May be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the models of a batch or a channel, and report.json, into a folder.

    A channel needs only read access to the store. The folder changes in one step.
    """
    from graphkiln.tasks.reports.delivery import Selection

    if (batch is None) == (channel is None):
        raise RequestError("Name either a batch or a channel.", "graphkiln fetch latest -o DIR")
    selection = Selection(_split(targets), models or ())
    if channel is not None:
        from graphkiln.farm.channel_sync import sync_channel

        status = sync_channel(channel, folder, open_store(), selection)
    else:
        with open_farm() as farm:
            status = farm.status(farm.find(batch or ""), folder, selection)
    if status["finished"] is None:
        print_note("The batch has not ended, so some models are missing. `wait -o` gets them all.")
    _Outputs(as_json, folder).write(status)


def _split(lists: list[str] | None) -> list[str]:
    return [name.strip() for names in lists or () for name in names.split(",")]


def retry(batch: BatchId, wait: Wait = False, folder: Folder = None, as_json: Json = False) -> None:
    """Run a batch's failed and cancelled jobs again, from the sources captured at submission.

    If no worker has the batch's compiler any more, all its unfinished jobs move to this one.
    """
    outputs = _Outputs(as_json, folder)
    with open_farm() as farm:
        batch = farm.find(batch)
        with farm.owning(batch):
            err.print(f"Jobs to be tried again: {farm.retry(batch)}.")
            if wait or folder or not farm.is_shared:
                follow(farm, batch)
        status = outputs.read(farm, batch)
    if any(group["stage"] == "source" for group in status["failures"]):
        print_note("Files that could not be read are read again only by a new `submit`.")
    outputs.write(status)


def cancel(batch: BatchId, as_json: Json = False) -> None:
    """Stop a batch. What it has built is kept."""
    with open_farm() as farm:
        batch = farm.find(batch)
        count = farm.cancel(batch)
        if as_json:
            print(to_json(farm.status(batch)), end="")
        else:
            counts = tally(farm.records.summary(batch).counts)
            done = f"Jobs cancelled: {count}." if count else "It had already ended."
            out.print(f"{done} Batch {batch}: {counts}.", soft_wrap=True)


def follow(farm: "Farm", batch: str, timeout: float | None = None) -> None:
    """Wait for a batch, showing its progress."""
    try:
        with watching() as watcher:
            summary = farm.wait(batch, watcher, timeout)
    except KeyboardInterrupt:
        if batch == farm.owned:
            print_note("Stopping. What was built is kept: run the same command again to resume.")
        else:
            print_note(f"The batch goes on. `graphkiln cancel {batch}` stops it.")
        raise
    if summary.finished is None:
        raise GraphKilnError(
            f"Batch {batch} has not ended after {timeout:g} s: {tally(summary.counts)}.",
            hint=f"It goes on. See `graphkiln status {batch}`.",
        )
