"""`graphkiln bank`: the results of tuning."""

import re
from pathlib import Path
from typing import Annotated

import typer

from graphkiln.cli.arguments import Json
from graphkiln.cli.output import out, print_json, print_note, table
from graphkiln.files import check_destination, publish
from graphkiln.pipeline.bank import Bank, Record, decode, encode, winners
from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.runtime.errors import RequestError
from graphkiln.runtime.text import one_line
from graphkiln.store import open_store

app = typer.Typer(help="List, export and merge the results of tuning.")

BankFolder = Annotated[
    Path | None,
    typer.Option(help="The folder of an operator_bank or model_bank, in place of the store."),
]


@app.command("list")
def list_records(folder: BankFolder = None, as_json: Json = False) -> None:
    """Show the best choice for each problem, by kind of CPU."""
    records = winners(_open(folder).read())
    if as_json:
        rows = [{**vars(record), "current": record.is_current} for record in records]
        return print_json({"cpu": cpu_kind(), "records": rows})
    current = [record for record in records if record.is_current]
    for cpu, target in sorted({(record.cpu, record.target) for record in current}):
        listing = table("speedup", "choice", "for", "problem")
        for record in (r for r in current if (r.cpu, r.target) == (cpu, target)):
            cells = record.choice, record.model[:12] or "any", _in_brief(record.problem)
            listing.add_row(f"{record.speedup:.2f}x", *map(one_line, cells))
        out.print(f"{target} on {cpu}{', this kind' * (cpu == cpu_kind())}:", style="bold")
        out.print(listing)
    if outdated := len(records) - len(current):
        print_note(f"Unused, since they are for other kernels: {outdated}. See `bank clear`.")
    return None if current else out.print("The bank is empty. Compile with --tune to fill it.")


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="The file to write, with a line for each record.")],
    folder: BankFolder = None,
) -> None:
    """Write the bank to a file, for `merge` in another store."""
    check_destination(file)
    records = [record for record in _open(folder).read() if record.is_current]
    publish(file, encode(records))
    out.print(f"Wrote {len(records)} records to {file}.", soft_wrap=True)


@app.command()
def merge(
    files: Annotated[list[Path], typer.Argument(help="Files that `export` has written.")],
    folder: BankFolder = None,
    as_json: Json = False,
) -> None:
    """Add exported records. Only a better result replaces an entry."""
    read = [_read(file) for file in files]
    records = [record for sound, _ in read for record in sound]
    current = [record for record in records if record.is_current]
    bank = _open(folder, may_be_new=True)
    before = {record.subject: record.speedup for record in winners(bank.read())}
    bank.add(current)
    better = [r for r in winners(current) if r.speedup > before.get(r.subject, 0)]
    counts = {
        "better": len(better),
        "other_kernels": len(records) - len(current),
        "damaged": sum(damaged for _, damaged in read),
    }
    if counts["other_kernels"]:
        print_note(f"Left out, since they are for other kernels: {counts['other_kernels']}.")
    if counts["damaged"]:
        print_note(f"Left out, since they are damaged: {counts['damaged']}.")
    return print_json(counts) if as_json else out.print(f"New or better entries: {len(better)}.")


@app.command()
def clear(
    everything: Annotated[bool, typer.Option("--all", help="Remove this release's too.")] = False,
    folder: BankFolder = None,
) -> None:
    """Remove the records of other releases' kernels."""
    bank = _open(folder)
    before = len(bank.read())
    bank.clear(keep_current=not everything)
    out.print(f"Records removed: {before - len(bank.read())}.")


def _in_brief(problem: str) -> str:
    """Keep the operator, its tensors and its strides."""
    parts = re.findall(r"\w+=\w+\[[\d~,]+\]|strides=\[[\d,]+\]", problem)
    return " ".join([problem.partition("(")[0], *parts]) if parts else problem


def _open(folder: Path | None, may_be_new: bool = False) -> Bank:
    if folder and not folder.is_dir() and (folder.exists() or not may_be_new):
        raise RequestError(f"There is no folder {folder}.", "Check the path.")
    return Bank.in_folder(folder.absolute()) if folder else Bank(open_store().files)


def _read(file: Path) -> tuple[list[Record], int]:
    try:
        records, damaged = decode(file.read_bytes())
    except OSError as error:
        raise RequestError(f"{file} cannot be read: {error.strerror}.", "Check the path.") from None
    if damaged and not records:
        hint = "Give a file that `graphkiln bank export` has written."
        raise RequestError(f"{file} holds no sound record of a bank.", hint)
    return records, damaged
