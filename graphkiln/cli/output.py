"""How commands speak: results on standard output, progress and errors on standard error.

Rich takes 35 ms to import, so it waits for the first table, colour or progress bar.
"""

import json
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from graphkiln.runtime.errors import GraphKilnError
from graphkiln.runtime.text import one_line, printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

_SLOW_SECONDS = 4


class _Stream:
    def __init__(self, stderr: bool) -> None:
        self._stderr = stderr

    @cached_property
    def console(self) -> "Console":
        from graphkiln.cli.console import PlainConsole

        return PlainConsole(self._stderr)

    @property
    def is_terminal(self) -> bool:
        stream = sys.stderr if self._stderr else sys.stdout
        return bool(stream and stream.isatty())

    def print(self, *items: Any, **settings: Any) -> None:
        self.console.print(*items, **settings)


out, err = _Stream(stderr=False), _Stream(stderr=True)


def print_plainly(text: str) -> None:
    print(printable(text), flush=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def print_error(error: GraphKilnError) -> None:
    _print_labelled("error", "bold red", error.message)
    if error.hint:
        _print_labelled("hint", "bold cyan", error.hint)


def print_note(note: str) -> None:
    _print_labelled("note", "bold yellow", note)


def _print_labelled(label: str, style: str, message: str) -> None:
    """Further lines are indented, so that no name in a message can pass for another message."""
    from rich.text import Text

    text = re.sub(r"\n(?=\S)", "\n  ", printable(message))
    err.print(Text.assemble((f"{label}: ", style), text), soft_wrap=True)


def lines(items: Iterable[str]) -> "Text":
    from rich.text import Text

    return Text("\n".join(map(one_line, items)))


def some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def table(*columns: str, title: str | None = None) -> "Table":
    """Return an empty table in the house style. Long cells wrap; they are never cut."""
    from rich import box

    from graphkiln.cli.console import PlainTable

    result = PlainTable(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for column in columns:
        result.add_column(column, overflow="fold")
    return result


@contextmanager
def progress(names: Sequence[str]) -> Iterator[Callable[..., None]]:
    """Show a bar on a terminal. The caller announces each of `names`, perhaps with a detail."""
    if not err.is_terminal:
        yield lambda name, detail="": None
        return
    from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), "{task.description:10}", BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=err.console, transient=True) as bar:
        task = bar.add_task("", total=len(names))
        yield lambda name, detail="": bar.update(
            task, description=f"{name} {detail}", completed=names.index(name)
        )


@contextmanager
def noting_if_slow(note: str) -> Iterator[threading.Timer]:
    """Yield a timer. Once started, it prints the note unless it is cancelled within seconds."""
    timer = threading.Timer(_SLOW_SECONDS, print_note, [note])
    try:
        yield timer
    finally:
        timer.cancel()
