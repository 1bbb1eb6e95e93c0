"""`graphkiln schedule`: manifests that are submitted by the clock."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphkiln.cli.arguments import Json, Manifest, Wait, open_farm
from graphkiln.cli.batch_output import local_time, styled
from graphkiln.cli.batches import follow
from graphkiln.cli.output import out, print_json, print_note, table
from graphkiln.runtime.errors import GraphKilnError
from graphkiln.tasks.records.jobs import new_batch_id

if TYPE_CHECKING:
    from graphkiln.farm.runs import Runs

app = typer.Typer(help="Recompile a manifest by the clock, and keep its last good models.")

Name = Annotated[str, typer.Argument(help="The schedule's name, which is its channel's too.")]


@app.command()
def add(
    name: Name,
    manifest: Manifest,
    cron: Annotated[str, typer.Option(help="When to run, such as '0 2 * * *'.")],
    tz: Annotated[str, typer.Option(help="The time zone, such as Europe/Berlin.")] = "UTC",
    webhook: Annotated[str, typer.Option(help="A URL to POST each outcome to.")] = "",
    replace: Annotated[bool, typer.Option("--replace", help="Change it if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Add a schedule. The scheduler reads the manifest at this path, afresh for each run."""
    from graphkiln.tasks.manifest.expansion import expand_manifest
    from graphkiln.tasks.schedules.records import Schedule
    from graphkiln.tasks.schedules.webhook import check_webhook

    if webhook:
        check_webhook(webhook)
    path = expand_manifest(manifest).path
    with _runs() as runs:
        now = runs.schedules.now()
        schedule = Schedule(name, str(path), " ".join(cron.split()), tz, now, webhook.strip())
        runs.schedules.add(schedule, replace)
        _show(runs, [name], as_json)


@app.command("list")
def list_schedules(as_json: Json = False) -> None:
    """List the schedules."""
    with _runs() as runs:
        _show(runs, sorted(runs.schedules.names()), as_json)


@app.command()
def pause(name: Name, as_json: Json = False) -> None:
    """Stop a schedule from firing. A run in progress goes on."""
    with _runs() as runs:
        runs.schedules.set(name, paused=True)
        _show(runs, [name], as_json)


@app.command()
def resume(name: Name, as_json: Json = False) -> None:
    """Let a paused schedule fire again, from its next time."""
    with _runs() as runs:
        runs.schedules.resume(name)
        _show(runs, [name], as_json)


@app.command()
def remove(name: Name, as_json: Json = False) -> None:
    """Remove a schedule with its history and its channel, and cancel a run in progress."""
    with _runs() as runs:
        runs.remove(name)
    if as_json:
        return print_json({"removed": name})
    return out.print(f"Removed the schedule and the channel {name}.")


@app.command()
def run(name: Name, wait: Wait = False, as_json: Json = False) -> None:
    """Run a schedule now."""
    from graphkiln.tasks.schedules.report import run_document

    with _runs() as runs, runs.farm.owning(batch := new_batch_id()):
        mine = runs.start_now(name, batch)
        if mine.outcome == "running" and (wait or not runs.farm.is_shared):
            follow(runs.farm, mine.batch)
            mine = runs.await_end(name, mine)
    if as_json:
        print_json(run_document(mine))
    else:
        words = f"{name} {mine.outcome}{f', batch {mine.batch}' if mine.batch else ''}. {mine.note}"
        out.print(words.strip(), soft_wrap=True)
    if mine.outcome == "held":
        print_note(f"The channel stays. `graphkiln schedule promote {name}` releases this run.")
    raise typer.Exit(1 if mine.outcome in ("failed", "held") else 0)


@app.command()
def history(
    name: Name,
    limit: Annotated[int, typer.Option(min=1, help="How many runs to list.")] = 20,
    as_json: Json = False,
) -> None:
    """List a schedule's latest runs, the missed and skipped ones too."""
    from graphkiln.tasks.schedules.cron import known_zone
    from graphkiln.tasks.schedules.report import run_document

    with _runs() as runs:
        zone = known_zone(runs.settled(name).zone)
        found = [run_document(one) for one in runs.schedules.look(name).runs[:limit]]
        _warn_if_unserved(runs)
    if as_json:
        return print_json({"schedule": name, "runs": found})
    rows = table(f"Due ({zone})", "Outcome", "Batch", "Note")
    rows.columns[2].no_wrap = True
    for one in found:
        due = local_time(one["due"], zone)
        rows.add_row(due, styled(one["outcome"]), one["batch"], one["note"])
    return out.print(rows if found else f"{name} has not run yet.")


@app.command()
def promote(name: Name, as_json: Json = False) -> None:
    """Release a run that was held, so that the channel serves its models."""
    from graphkiln.tasks.schedules.channels import promote

    with _runs() as runs:
        runs.settled(name)
        move = partial(promote, now=runs.schedules.now(), store=runs.farm.store)
        release = runs.schedules.change(name, move)
    if as_json:
        return print_json({"schedule": name, "channel": release.batch})
    return out.print(f"The channel {name} is now at batch {release.batch}.")


@app.command()
def rollback(name: Name, as_json: Json = False) -> None:
    """Move a channel back to the models that it had before."""
    from graphkiln.tasks.schedules.channels import roll_back

    with _runs() as runs:
        paused = runs.settled(name).paused
        move = partial(roll_back, now=runs.schedules.now(), store=runs.farm.store)
        release = runs.schedules.change(name, move)
    if not paused:
        print_note(f"The next good run moves it on. `graphkiln schedule pause {name}` keeps it.")
    if as_json:
        return print_json({"schedule": name, "channel": release.batch})
    return out.print(f"The channel {name} is back at batch {release.batch}.")


@contextmanager
def _runs() -> Iterator["Runs"]:
    from graphkiln.farm.runs import Runs

    with open_farm() as farm:
        yield Runs(farm, remembers=True)


def _show(runs: "Runs", names: list[str], as_json: bool) -> None:
    found = [*filter(None, (_describe(runs, name) for name in names))]
    if found:
        _warn_if_unserved(runs)
    if as_json:
        return print_json({"schedules": found})
    rows = table("Name", "When", "Next", "Last run", "Channel")
    for one in found:
        due = "paused" if one["paused"] else "never"
        if one["next"]:
            due = local_time(one["next"], one["tz"]) + " (overdue)" * one["overdue"]
        last = styled(one["last"]["outcome"]) if one["last"] else ""
        rows.add_row(one["name"], f"{one['cron']} {one['tz']}", due, last, one["channel"])
        held = one["held"] and f"A run is held. {' '.join(one['held']['held_by'].values())}"
        for note in filter(None, [one["error"], held, one["webhook_error"]]):
            print_note(f"{one['name']}: {note}")
    return out.print(rows if found else "There are no schedules.")


def _describe(runs: "Runs", name: str) -> dict[str, Any] | None:
    """Return a schedule's document, or None if it has been removed."""
    from graphkiln.tasks.schedules.report import schedule_document

    try:
        if runs.schedules.reconcile(name).schedule:
            runs.settled(name)
    except GraphKilnError as error:  # One schedule's trouble must not hide the others.
        print_note(f"{name}: {error.message} {error.hint}")
    found = runs.schedules.look(name)
    if found.schedule is None:
        return None
    return schedule_document(found.schedule, found.runs, runs.schedules.now())


def _warn_if_unserved(runs: "Runs") -> None:
    from graphkiln.tasks.records.roster import scheduler_hosts

    if not scheduler_hosts(runs.farm.redis_records):
        print_note("No scheduler is running, so nothing fires. Start `graphkiln scheduler`.")
