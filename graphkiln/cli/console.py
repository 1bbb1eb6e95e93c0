"""Rich's console and table, made safe for names from models and manifests. See `output`."""

from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from graphkiln.runtime.text import one_line, printable


class PlainConsole(Console):
    """Names are shown as they are: no markup, and no control codes."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, stderr=stderr)

    def render_str(self, text: str, **settings: Any) -> Text:
        return super().render_str(printable(text), **settings)


class PlainTable(Table):
    """A string fills one line of its cell, whatever it holds. `lines` makes a cell of several."""

    def add_row(self, *cells: RenderableType | None, **settings: Any) -> None:
        super().add_row(*(one_line(c) if isinstance(c, str) else c for c in cells), **settings)
