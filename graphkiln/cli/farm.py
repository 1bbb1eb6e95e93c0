"""The commands that run and examine a farm's processes."""

import os
import socket
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from graphkiln.cli.arguments import Json, amount, open_farm
from graphkiln.cli.batch_output import styled
from graphkiln.cli.output import out, print_json, print_note, table
from graphkiln.pipeline.stages import STAGES, taken_with
from graphkiln.runtime.errors import GraphKilnError, RequestError
from graphkiln.tasks.reports.documents import worker_document
from graphkiln.tasks.units import parse_bytes, parse_seconds, show_bytes

_MOST_SLOTS = 1024

Check = Annotated[
    bool, typer.Option("--check", help="Start nothing: exit with 0 if one runs on this machine.")
]


def worker(
    concurrency: Annotated[
        int | None,
        typer.Option("--concurrency", "-c", min=1, max=_MOST_SLOTS, help="Slots. Default: cores."),
    ] = None,
    autoscale: Annotated[
        str | None, typer.Option(metavar="MAX,MIN", help="Follow the depth of the queues.")
    ] = None,
    stages: Annotated[
        str | None, typer.Option(help=f"Take only some of: {', '.join(STAGES)}.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(help="For all stages together. Default: 80% of the machine's.")
    ] = None,
    time_limit: Annotated[str, typer.Option(help="For a stage whose job sets none.")] = "1h",
    copies: Annotated[str, typer.Option(help="Disk for copies of a remote store.")] = "20GB",
    check: Check = False,
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
    batch: Annotated[Path | None, typer.Option(hidden=True)] = None,  # Its records, with no Redis.
) -> None:
    """Take jobs from the farm until stopped. SIGTERM lets the running stages finish."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Each slot is one core.
    from graphkiln.tasks.records.roster import list_workers, worker_name

    if check:
        with open_farm() as farm:
            names = [one.name.partition("@")[2] for one in list_workers(farm.redis_records)]
        return _check_here("worker", names)
    from graphkiln.workers.isolation import Limits
    from graphkiln.workers.processes import default_memory
    from graphkiln.workers.serverless import run_batch

    limits = Limits(
        amount(parse_seconds, time_limit, "--time-limit"),
        amount(parse_bytes, memory, "--memory") if memory else default_memory(),
    )
    slots = _slots(concurrency, autoscale)
    if batch and parent:
        return run_batch(batch, slots[0], limits, parent)
    from graphkiln.workers.celery_worker import Settings
    from graphkiln.workers.supervisor import Supervisor

    settings = Settings(worker_name(), _stages(stages), *slots, limits, quiet=parent is not None)
    most_copies = amount(parse_bytes, copies, "--copies")
    with open_farm() as farm:
        if not farm.is_shared:
            print_note("GRAPHKILN_BROKER is not set, so this worker serves the private Redis.")
        return Supervisor(farm, settings, most_copies, parent).run()


def scheduler(check: Check = False) -> None:
    """Run the schedules until stopped. Several may run at once: each time fires only once."""
    from graphkiln.tasks.records.roster import scheduler_hosts

    with open_farm() as farm:
        if check:
            return _check_here("scheduler", scheduler_hosts(farm.redis_records))
        from graphkiln.farm.scheduler import Scheduler

        if not farm.is_shared:
            print_note("GRAPHKILN_BROKER is not set. Run `graphkiln worker` on this machine too.")
        return Scheduler(farm).run()


def workers(as_json: Json = False) -> None:
    """List the running workers."""
    from graphkiln.tasks.records.roster import list_workers

    with open_farm() as farm:
        found = list_workers(farm.redis_records)
    if as_json:
        return print_json({"workers": [*map(worker_document, found)]})
    rows = table("Worker", "Busy", "Memory", "Stages", "Compiler")
    for one in found:
        busy = f"{len(one.jobs)} of {one.slots}{', draining' if one.draining else ''}"
        stages = "all" if len(taken_with(one.stages)) == len(STAGES) else ", ".join(one.stages)
        rows.add_row(one.name, busy, show_bytes(one.memory), stages, one.compiler[:12])
    for trouble in sorted({one.trouble for one in found} - {""}):
        print_note(trouble)
    return out.print(rows if found else "No worker is running. Start one with `graphkiln worker`.")


def doctor(as_json: Json = False) -> None:
    """Build and run a small model, and check the store, the broker and its settings."""
    from graphkiln.tools.doctor import examine

    findings = examine()
    if as_json:
        fields = ("subject", "level", "message", "hint")
        rows = [{name: getattr(one, name) for name in fields} for one in findings]
        print_json({"findings": rows})
    for finding in () if as_json else findings:
        words = f" {finding.subject}: {finding.message} {finding.hint}".rstrip()
        line = Text.assemble(styled(finding.level), " " * (7 - len(finding.level)), words)
        out.print(line, soft_wrap=True)
    raise typer.Exit(max(finding.exit_status for finding in findings))


def _check_here(kind: str, hosts: list[str]) -> None:
    if socket.gethostname() not in hosts:
        raise GraphKilnError(f"No {kind} on this machine is alive.", f"Run `graphkiln {kind}`.")
    out.print(f"A {kind} on this machine is alive.")


def _stages(text: str | None) -> list[str]:
    names = list(STAGES) if text is None else [name.strip() for name in text.split(",")]
    for name in names:
        if name not in STAGES:
            raise RequestError(f"There is no stage {name!r}.", f"Use: {', '.join(STAGES)}.")
    return taken_with(names)


def _slots(concurrency: int | None, autoscale: str | None) -> tuple[int, int]:
    from graphkiln.runtime.cpu import usable_cores

    if autoscale is None:
        return (concurrency or usable_cores(),) * 2
    if concurrency is not None:
        raise RequestError("Both --concurrency and --autoscale are given.", "Keep one.")
    match [int(part) if part.strip().isdecimal() else -1 for part in autoscale.split(",")]:
        case [most, least] if 0 <= least <= most and 0 < most <= _MOST_SLOTS:
            return most, least
    raise RequestError(f"--autoscale is {autoscale!r}.", "Give the most and least slots, as 8,1.")
