"""How commands speak: results on standard output, progress and errors on standard error."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from graphkiln.runtime.errors import GraphKilnError

# Markup is off: names from models and manifests are full of square brackets.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def print_error(error: GraphKilnError) -> None:
    err.print(Text.assemble(("error: ", "bold red"), error.message), soft_wrap=True)
    if error.hint:
        err.print(Text.assemble(("hint: ", "bold cyan"), error.hint), soft_wrap=True)


def print_note(note: str) -> None:
    err.print(Text.assemble(("note: ", "bold yellow"), note), soft_wrap=True)


def table(*columns: str, title: str | None = None) -> Table:
    """Return an empty table in the house style. Long cells wrap; they are never cut."""
    result = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for column in columns:
        result.add_column(column, overflow="fold")
    return result


@contextmanager
def progress(steps: Sequence[str]) -> Iterator[Callable[[str], None]]:
    """Show a bar on a terminal. The caller announces each step as it starts."""
    if not err.is_terminal:
        yield lambda step: None
        return
    from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), "{task.description:10}", BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=err, transient=True) as bar:
        task = bar.add_task("", total=len(steps))
        yield lambda step: bar.update(task, description=step, completed=steps.index(step))
