"""How commands speak: results on standard output, progress and errors on standard error."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from graphkiln.runtime.errors import GraphKilnError

_SLOW_SECONDS = 4


class _Console(Console):
    """Names from models and manifests are shown as they are: no markup, and no control codes."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, stderr=stderr)

    def render_str(self, text: str, **settings: Any) -> Text:
        return super().render_str(printable(text), **settings)


out, err = _Console(stderr=False), _Console(stderr=True)


def printable(text: str) -> str:
    """Keep a name from steering the terminal, or from failing to encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def print_error(error: GraphKilnError) -> None:
    err.print(Text.assemble(("error: ", "bold red"), printable(error.message)), soft_wrap=True)
    if error.hint:
        err.print(Text.assemble(("hint: ", "bold cyan"), printable(error.hint)), soft_wrap=True)


def print_note(note: str) -> None:
    err.print(Text.assemble(("note: ", "bold yellow"), printable(note)), soft_wrap=True)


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


@contextmanager
def noting_if_slow(note: str) -> Iterator[threading.Timer]:
    """Yield a timer. Once started, it prints the note unless it is cancelled within seconds."""
    timer = threading.Timer(_SLOW_SECONDS, print_note, [note])
    try:
        yield timer
    finally:
        timer.cancel()
