"""`graphkiln plan`."""

from collections.abc import Mapping
from typing import Any

import typer

from graphkiln.cli.arguments import Json, Manifest, open_farm
from graphkiln.cli.batch_output import bar, print_failure, styled, variant
from graphkiln.cli.output import out, print_error, print_json, print_note, table
from graphkiln.tasks.reports.documents import to_json

_MOST_ROWS = 200


def plan(manifest: Manifest, as_json: Json = False) -> None:
    """Say what a manifest would build and why, and list its faults. Nothing is built."""
    from graphkiln.tasks.manifest.expansion import expand_manifest
    from graphkiln.tasks.manifest.file import ManifestError
    from graphkiln.tasks.plan import plan_document
    from graphkiln.tasks.submission import prepare_jobs

    try:
        expansion = expand_manifest(manifest)
    except ManifestError as error:
        print_error(error)
        if as_json:
            faults = [vars(fault) for fault in error.faults]
            print_json({"error": {"message": error.message, "hint": error.hint}, "faults": faults})
        raise typer.Exit(error.exit_status) from None
    for note in expansion.notes:
        print_note(note)
    with open_farm() as farm, bar("files read") as show:
        jobs = prepare_jobs(expansion, farm.store, show, farm.workers())
        document = plan_document(expansion, jobs, farm.store, farm.records)
    if as_json:
        print(to_json(document), end="")
    else:
        _print_plan(document, str(manifest))
    if document["counts"]["fail"]:
        raise typer.Exit(1)


def _print_plan(document: Mapping[str, Any], manifest: str) -> None:
    jobs = document["jobs"]
    shown = jobs if len(jobs) <= _MOST_ROWS else [job for job in jobs if job["why"]][:_MOST_ROWS]
    rows = table("Model", "Variant", "Action", "From stage", "Why")
    for job in shown:
        action = styled(job["action"])
        rows.add_row(job["model"], variant(job), action, job["from_stage"], job["why"])
    if shown:
        out.print(rows)
    if len(shown) < len(jobs):
        out.print(f"{len(jobs) - len(shown)} more jobs are not listed; --json has them all.")
    causes: dict[tuple[str, str, str], list[str]] = {}
    for job in jobs:
        if error := job["error"]:
            cause = error["stage"], f"{manifest}:{job['line']}: {error['message']}", error["hint"]
            causes.setdefault(cause, []).append(f"{job['model']}/{variant(job)}")
    for (stage, message, hint), labels in causes.items():
        print_failure({"stage": stage, "message": message, "hint": hint}, labels)
    summary = (
        "{cached} cached, {build} to build, {verify} to verify or measure only, {fail} would fail."
    )
    out.print(summary.format(**document["counts"]))
