"""Showing users' names so that they stay text: in a terminal, a log or a spreadsheet."""

_FORMULA_STARTS = ("=", "+", "-", "@")


def one_line(text: str) -> str:
    """Escape whatever could steer a terminal, forge a line of a log, or fail to encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable(text: str) -> str:
    """The same for a message, which keeps its lines and tabs."""
    return "\n".join("\t".join(map(one_line, line.split("\t"))) for line in text.split("\n"))


def csv_text(text: str) -> str:
    """Return a CSV cell that spreadsheets do not evaluate. They take ' to mean text."""
    text = one_line(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
